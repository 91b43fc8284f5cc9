package containerd

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"path/filepath"
	"strings"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/diff"
	"github.com/containerd/containerd/v2/core/metadata"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/containerd/v2/plugins"
	"github.com/containerd/containerd/v2/plugins/services"
	"github.com/containerd/plugin"
	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/containerd/hoststore"
	"kelp/internal/node/containerd/image"
	"kelp/internal/node/containerd/layer"
	"kelp/internal/node/containerd/store"
	"kelp/internal/node/containerd/task"
	"kelp/internal/sys/atomicfile"
	"kelp/internal/sys/health"
)

// newStore puts the packages hoststore, store and layer in their places among upstream's plugins.
func newStore(n *plan.Node) *store.Store {
	tasks, _ := filepath.Glob(filepath.Join(nodefs.ContainerdState, uri(plugins.RuntimePluginV2, "task"), "*", "*"))
	s := &store.Store{
		Root: nodefs.ContainerdRoot, Snapshotter: n.Snapshotter,
		Catalog: image.NodeCatalog, Marks: nodefs.Run + "/layers", PodsRun: len(tasks) > 0,
	}
	wrap(uri(plugins.ContentPlugin, "content"), func(_ *plugin.InitContext, own content.Store) (any, error) {
		return s.Keep(&hoststore.Content{Store: own, Host: hoststore.NewClient(hoststore.NodeSocket)}), nil
	})
	wrap(uri(plugins.MetadataPlugin, "bolt"), func(ic *plugin.InitContext, db *metadata.DB) (any, error) {
		if err := s.Open(ic.Context, db); err != nil {
			return nil, err
		}
		return db, image.ForgetCutPulls(namespaces.WithNamespace(ic.Context, task.Namespace), metadata.NewImageStore(db))
	})
	wrap(uri(plugins.DiffPlugin, "walking"), func(ic *plugin.InitContext, upstream diff.Comparer) (any, error) {
		db, err := single[*metadata.DB](ic, plugins.MetadataPlugin)
		if err != nil {
			return nil, err
		}
		return struct {
			diff.Comparer
			diff.Applier
		}{upstream, layer.Applier{Content: db.ContentStore()}}, nil
	})
	wrap(uri(plugins.ServicePlugin, services.SnapshotsService), func(_ *plugin.InitContext, all map[string]snapshots.Snapshotter) (any, error) {
		all = maps.Clone(all)
		all[n.Snapshotter] = s.Layers()
		return all, nil
	})
	return s
}

// lostImages is the check that tells kelp up and kelp status of them.
func lostImages(s *store.Store) func(context.Context) health.Report {
	const most = 10
	return func(ctx context.Context) (r health.Report) {
		names, more, err := s.Lost(ctx)
		if err != nil {
			return health.Problem("the list of loaded images cannot be read: %v", err)
		}
		if more {
			r.Add(health.Warning("containerd's database was damaged and has been rebuilt, and all images that an earlier kelp loaded were lost with it; load them again"))
		}
		if len(names) > most {
			names = append(names[:most], "and more, which kelp logs containerd names")
		}
		if len(names) > 0 {
			r.Add(health.Warning("these loaded images were lost, since their files were damaged: %s; load them again, or forget them with kelp image rm", strings.Join(names, ", ")))
		}
		return r
	}
}

// syncPullRecords syncs what the kubelet notes of its pulls, which it does not.
// After a power cut, an image with no note would be open to pods that have no
// login for it, and one with an empty note would need its registry again.
func syncPullRecords(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	var files []string
	switch req := req.(type) {
	case *cri.PullImageRequest:
		files, _ = filepath.Glob(image.PullIntents + "/*")
	case *cri.CreateContainerRequest:
		files = []string{image.PullRecord(req.GetConfig().GetImage().GetImage())}
	}
	for _, file := range files {
		err := store.SyncFile(file)
		if err == nil {
			err = atomicfile.SyncDir(filepath.Dir(file))
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	return next(ctx, req)
}
