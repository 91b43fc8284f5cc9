package nodeapi

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"time"

	"kelp/internal/image"
	"kelp/internal/image/fanout"
	"kelp/internal/image/report"
	"kelp/internal/plan"
)

const (
	imagesPath = "/images"
	// stallTime is how long one node may hold up the others' load.
	stallTime = 2 * time.Minute
)

func serveList(w http.ResponseWriter, r *http.Request) {
	list, err := image.List(r.Context())
	respond(w, list, err)
}

func (s Server) serveLoad(w http.ResponseWriter, r *http.Request) {
	loaded, err := image.Load(r.Context(), s.Node, r.Body)
	respond(w, loaded, err)
}

func respond(w http.ResponseWriter, answer any, err error) {
	if err != nil {
		http.Error(w, err.Error(), http.StatusUnprocessableEntity)
		return
	}
	_ = json.NewEncoder(w).Encode(answer) // The client has gone.
}

// LoadImages streams an archive to the named nodes, or with no names to all
// that this node may reach. A node's failure is in the report, not the error.
func LoadImages(ctx context.Context, n *plan.Node, names []string, archive io.Reader) (report.Load, error) {
	nodes, err := choose(ctx, n, names)
	if err != nil {
		return report.Load{}, err
	}
	all := report.Load{Nodes: make([]report.Node, len(nodes)), Alone: n.Worker && n.Foreign == nil && len(names) == 0}
	var readers []fanout.Reader
	for i, node := range nodes {
		readers = append(readers, func(ctx context.Context, archive io.Reader) {
			result := &all.Nodes[i]
			var err error
			if result.Name = node.name; node.name == n.Name {
				result.Loaded, err = image.Load(ctx, n, archive)
			} else {
				err = node.call(ctx, http.MethodPost, archive, &result.Loaded)
			}
			if errors.Is(err, context.Canceled) && ctx.Err() != nil {
				err = context.Cause(ctx)
			}
			if err != nil {
				result.Error = err.Error()
			}
		})
	}
	patience := stallTime
	if len(nodes) == 1 {
		patience = 24 * time.Hour // It holds up nobody.
	}
	fanout.Run(ctx, archive, patience, readers)
	return all, nil
}

// ListImages returns the images of the one named node, or with no name this node's.
func ListImages(ctx context.Context, n *plan.Node, names []string) (list []image.Image, _ error) {
	if len(names) == 0 || names[0] == n.Name {
		return image.List(ctx)
	}
	nodes, err := choose(ctx, n, names[:1])
	if err != nil {
		return nil, err
	}
	err = nodes[0].call(ctx, http.MethodGet, nil, &list)
	return list, err
}
