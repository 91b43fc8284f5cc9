package nodeapi

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/opencontainers/go-digest"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"kelp/internal/contract/imagereport"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/builder/buildcache"
	"kelp/internal/node/component/client"
	"kelp/internal/node/containerd/image"
)

// A control-plane node gives the others the images that were meant for all.
const (
	changesPath = "/shared/changes"
	partPath    = "/shared/part"
	catchUpPath = "/images/catch-up"
)

// The annotations of a control-plane Node that a Follower acts on.
const (
	// changedAnnotation has the time of the last load or removal there.
	changedAnnotation = "kelp/images-changed"
	// RegistryAnnotation has the port of the cluster's registry, if the node has it.
	RegistryAnnotation = "kelp/registry-port"
)

func serveChanges(w http.ResponseWriter, r *http.Request) {
	changes, err := image.SharedChanges(r.Context())
	respond(w, changes, err)
}

func servePart(w http.ResponseWriter, r *http.Request) {
	// After the first byte, the reader finds a failure by the digest.
	if err := image.CopyPart(r.Context(), r.URL.Query().Get("image"), digest.Digest(r.URL.Query().Get("digest")), w); err != nil {
		respond(w, nil, err)
	}
}

func (s Server) serveCatchUp(w http.ResponseWriter, r *http.Request) {
	respond(w, struct{}{}, s.Follower.catchUp(r.Context(), func() {}))
}

// announce has the nodes that missed a change catch up. If it fails, they do at their next start.
func announce(ctx context.Context, n *plan.Node, stamp image.Stamp) {
	if stamp.Local || n.Member == nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	if api, err := client.New(nodefs.Admin); err == nil {
		patch := fmt.Appendf(nil, `{"metadata": {"annotations": {%q: "%d"}}}`, changedAnnotation, stamp.Time)
		_, _ = api.CoreV1().Nodes().Patch(ctx, n.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	}
}

// AdoptBuilt loads the images that the builder lists into this node, and has the others catch up.
func AdoptBuilt(ctx context.Context, n *plan.Node, list io.Reader) (imagereport.Load, error) {
	built, err := buildcache.BuiltFormat.Read(list)
	if err != nil {
		return imagereport.Load{}, err
	}
	builder, err := buildcache.Connect()
	if err != nil {
		return imagereport.Load{}, err
	}
	defer builder.Close()
	stamp := newStamp(n, nil)
	own, err := image.Adopt(ctx, n, built, buildcache.Fetcher(builder), stamp)
	if err != nil {
		return imagereport.Load{}, err
	}
	defer announce(ctx, n, stamp)
	return onEach(ctx, n, nil, false, func(node target, result *imagereport.Loaded) (err error) {
		if node.name != n.Name {
			if err = errUnreachable; !node.away {
				err = node.request(ctx, http.MethodPost, catchUpPath, nil, &struct{}{})
			}
		}
		if errors.Is(err, errUnreachable) {
			result.Caveats = []string{"it is down or out of reach, and gets the image when it is back"}
			return nil
		} else if errors.Is(err, errOlder) {
			result.Caveats = []string{imagereport.OlderNote}
			return nil
		}
		*result = own
		return err
	})
}
