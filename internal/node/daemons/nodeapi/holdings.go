package nodeapi

import (
	"context"
	"net/http"
	"slices"
	"sync"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/containerd/image"
	"kelp/internal/node/snapshotpack"
)

const holdingsPath = "/holdings"

// Holdings are the user's data on one node.
type Holdings struct {
	Volumes []string `json:"volumes"`
	// Images has the digest of each loaded image, by its name.
	Images map[string]string `json:"images"`

	// Node is the node that was asked, and Err is set if it did not answer.
	Node string `json:"-"`
	Err  error  `json:"-"`
}

func (s Server) serveHoldings(w http.ResponseWriter, r *http.Request) {
	var mountPoints []string
	for _, m := range s.Node.Mounts() {
		mountPoints = append(mountPoints, m.Node)
	}
	held := Holdings{Images: map[string]string{}}
	loaded, err := image.Loaded(r.Context())
	for _, img := range loaded {
		held.Images[img.Name] = img.Target.Digest.String()
	}
	if err == nil {
		held.Volumes, err = snapshotpack.VolumesWithData(nodefs.Var, mountPoints)
	}
	respond(w, held, err)
}

// OthersHoldings asks each of the cluster's other members what it holds.
func OthersHoldings(ctx context.Context, n *plan.Node) ([]Holdings, error) {
	nodes, err := choose(ctx, n, nil)
	nodes = slices.DeleteFunc(nodes, func(t target) bool { return t.name == n.Name })
	all := make([]Holdings, len(nodes))
	var calls sync.WaitGroup
	for i, node := range nodes {
		calls.Go(func() {
			all[i].Node = node.name
			all[i].Err = node.request(ctx, http.MethodGet, holdingsPath, nil, &all[i])
		})
	}
	calls.Wait()
	return all, err
}
