package nodeapi

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"kelp/internal/contract/imagereport"
	"kelp/internal/contract/plan"
	"kelp/internal/node/builder/buildcache"
	"kelp/internal/node/containerd/image"
	"kelp/internal/node/daemons/nodeapi/fanout"
)

const (
	imagesPath = "/images"
	// taggedPath is for a load with a tag, which an earlier kelp would ignore at imagesPath.
	taggedPath = "/images/tagged"
	pullPath   = "/images/pull"
	prunePath  = "/images/prune"
	// stallTime is how long one node may hold up the others' load.
	stallTime = 2 * time.Minute
)

func serveList(w http.ResponseWriter, r *http.Request) {
	list, err := image.List(r.Context())
	respond(w, list, err)
}

func (s Server) serveLoad(w http.ResponseWriter, r *http.Request) {
	loaded, err := image.Load(r.Context(), s.Node, r.Body, r.URL.Query().Get("tag"), stampOf(r))
	respond(w, loaded, err)
}

func serveRemove(w http.ResponseWriter, r *http.Request) {
	names, err := imagereport.NamesFormat.Read(r.Body)
	if err == nil {
		names, err = image.Remove(r.Context(), names, stampOf(r))
	}
	respond(w, names, err)
}

func servePull(w http.ResponseWriter, r *http.Request) {
	names, err := imagereport.NamesFormat.Read(r.Body)
	if err == nil {
		names, err = image.Pull(r.Context(), names)
	}
	respond(w, names, err)
}

func servePrune(w http.ResponseWriter, r *http.Request) {
	pruned, err := prune(r.Context(), r.URL.Query().Get("all") == "true")
	respond(w, pruned, err)
}

func prune(ctx context.Context, all bool) (pruned imagereport.Loaded, err error) {
	if err = buildcache.Prune(ctx); errors.Is(err, buildcache.ErrInUse) {
		pruned.Caveats = []string{err.Error()}
	} else if err != nil {
		return pruned, fmt.Errorf("remove the build cache: %w", err)
	}
	pruned.Images, err = image.Prune(ctx, all)
	return pruned, err
}

func stampQuery(s image.Stamp) string { return fmt.Sprintf("?time=%d&local=%t", s.Time, s.Local) }

// stampOf reads a stampQuery. A control plane of an earlier kelp sends none.
func stampOf(r *http.Request) image.Stamp {
	stamp := image.Now(r.URL.Query().Get("local") == "true")
	if given, err := strconv.ParseInt(r.URL.Query().Get("time"), 10, 64); err == nil {
		stamp.Time = given
	}
	return stamp
}

// newStamp is for a command on the named nodes, or with no names on all that n may reach.
func newStamp(n *plan.Node, names []string) image.Stamp {
	return image.Now(len(names) > 0 || n.Role.IsWorker())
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
// The first of names may instead be imagereport.TagFlag and the image's new name.
func LoadImages(ctx context.Context, n *plan.Node, names []string, archive io.Reader) (imagereport.Load, error) {
	tag, path := "", imagesPath
	if len(names) > 0 && strings.HasPrefix(names[0], imagereport.TagFlag) {
		tag, names = strings.TrimPrefix(names[0], imagereport.TagFlag), names[1:]
	}
	if tag != "" {
		path = taggedPath
	}
	nodes, err := choose(ctx, n, names)
	if err != nil {
		return imagereport.Load{}, err
	}
	all, stamp := newReport(n, names, nodes), newStamp(n, names)
	var readers []fanout.Reader
	for i, node := range nodes {
		readers = append(readers, func(ctx context.Context, archive io.Reader) {
			result := &all.Nodes[i]
			var err error
			if node.name == n.Name {
				result.Loaded, err = image.Load(ctx, n, archive, tag, stamp)
			} else {
				err = node.request(ctx, http.MethodPost, path+stampQuery(stamp)+"&tag="+url.QueryEscape(tag), archive, &result.Loaded)
			}
			if errors.Is(err, context.Canceled) && ctx.Err() != nil {
				err = context.Cause(ctx)
			}
			settle(result, err, !stamp.Local)
		})
	}
	patience := stallTime
	if len(nodes) == 1 {
		patience = 24 * time.Hour // It holds up nobody.
	}
	fanout.Run(ctx, archive, patience, readers)
	announce(ctx, n, stamp)
	return all, nil
}

// RemoveImages removes the images that a JSON list names, from the nodes that
// LoadImages would reach. The report has those that each node had.
func RemoveImages(ctx context.Context, n *plan.Node, names []string, list io.Reader) (all imagereport.Removal, err error) {
	if all.Wanted, err = readNames(list); err != nil {
		return all, err
	}
	stamp := newStamp(n, names)
	defer announce(ctx, n, stamp)
	all.Outcome, err = onEach(ctx, n, names, !stamp.Local, func(node target, result *imagereport.Loaded) (err error) {
		if node.name != n.Name {
			return node.request(ctx, http.MethodDelete, imagesPath+stampQuery(stamp), imagereport.NamesFormat.Input(all.Wanted), &result.Images)
		}
		result.Images, err = image.Remove(ctx, all.Wanted, stamp)
		return err
	})
	return all, err
}

// PullImages has those nodes pull the images that a JSON list names.
func PullImages(ctx context.Context, n *plan.Node, names []string, list io.Reader) (imagereport.Load, error) {
	wanted, err := readNames(list)
	if err != nil {
		return imagereport.Load{}, err
	}
	// This node goes first, so that the others on its host find the layers in the cache.
	var own imagereport.Loaded
	var ownErr error
	if len(names) == 0 || slices.Contains(names, n.Name) {
		own.Images, ownErr = image.Pull(ctx, wanted)
	}
	return onEach(ctx, n, names, false, func(node target, result *imagereport.Loaded) error {
		if node.name != n.Name {
			return node.request(ctx, http.MethodPost, pullPath, imagereport.NamesFormat.Input(wanted), &result.Images)
		}
		*result = own
		return ownErr
	})
}

// PruneImages removes from each node its build cache, and what image.Prune does.
func PruneImages(ctx context.Context, n *plan.Node, all bool) (imagereport.Load, error) {
	return onEach(ctx, n, nil, false, func(node target, result *imagereport.Loaded) (err error) {
		if node.name != n.Name {
			return node.request(ctx, http.MethodPost, fmt.Sprintf("%s?all=%t", prunePath, all), nil, result)
		}
		*result, err = prune(ctx, all)
		return err
	})
}

func readNames(list io.Reader) ([]string, error) {
	names, err := imagereport.NamesFormat.Read(list)
	if err != nil {
		return nil, err
	}
	return image.FullNames(names)
}

// onEach acts on the chosen nodes at once, and reports how it went on each.
func onEach(ctx context.Context, n *plan.Node, names []string, repeated bool, act func(target, *imagereport.Loaded) error) (imagereport.Load, error) {
	nodes, err := choose(ctx, n, names)
	all := newReport(n, names, nodes)
	var calls sync.WaitGroup
	for i, node := range nodes {
		calls.Go(func() { settle(&all.Nodes[i], act(node, &all.Nodes[i].Loaded), repeated) })
	}
	calls.Wait()
	return all, err
}

// settle notes how a node fared. repeated is set for what a node's Follower makes up for.
func settle(result *imagereport.Node, err error, repeated bool) {
	if repeated && errors.Is(err, errOlder) {
		result.Away, result.Older = true, true
	} else if result.Away = repeated && errors.Is(err, errUnreachable); err != nil && !result.Away {
		result.Error = err.Error()
	}
}

func newReport(n *plan.Node, names []string, nodes []target) imagereport.Load {
	all := imagereport.Load{Alone: n.Role.IsWorker() && !n.Role.IsMixed() && len(names) == 0}
	for _, node := range nodes {
		all.Nodes = append(all.Nodes, imagereport.Node{Name: node.name})
	}
	return all
}

// ListImages returns the images of the one named node, or with no name this node's.
func ListImages(ctx context.Context, n *plan.Node, names []string) (list []imagereport.Image, _ error) {
	if len(names) == 0 || names[0] == n.Name {
		return image.List(ctx)
	}
	nodes, err := choose(ctx, n, names[:1])
	if err != nil {
		return nil, err
	}
	err = nodes[0].request(ctx, http.MethodGet, imagesPath, nil, &list)
	return list, err
}
