package store

import (
	"path/filepath"
	"testing"

	"github.com/containerd/containerd/v2/core/metadata"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/containerd/v2/plugins/content/local"
	"github.com/containerd/containerd/v2/plugins/snapshots/native"
	"github.com/containerd/errdefs"
	bolt "go.etcd.io/bbolt"
)

func TestALayerWhoseViewWasCollectedCanBeRemoved(t *testing.T) {
	ok := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	ctx, root := namespaces.WithNamespace(t.Context(), namespace), t.TempDir()
	file, err := bolt.Open(filepath.Join(root, "meta.db"), 0o600, nil)
	ok(err)
	defer file.Close()
	blobs, err := local.NewStore(filepath.Join(root, "content"))
	ok(err)
	backend, err := native.NewSnapshotter(filepath.Join(root, "native"))
	ok(err)
	defer backend.Close()
	s := &Store{Snapshotter: "native", db: metadata.NewDB(file, blobs, map[string]snapshots.Snapshotter{"native": backend})}
	ok(s.db.Init(ctx))
	layers := s.db.Snapshotter(s.Snapshotter)
	s.layers = &checking{syncing: syncing{layers, s}}

	_, err = layers.Prepare(ctx, "draft", "")
	ok(err)
	ok(layers.Commit(ctx, "layer", "draft", snapshots.WithLabels(map[string]string{"containerd.io/gc.root": "kept"})))
	_, err = layers.View(ctx, "view", "layer")
	ok(err)
	_, err = s.db.GarbageCollect(ctx)
	ok(err)
	if _, err := layers.Stat(ctx, "view"); !errdefs.IsNotFound(err) {
		t.Fatalf("the view was not collected: %v", err)
	}
	ok(s.removeSnapshot(ctx, "layer"))
	if _, err := layers.Stat(ctx, "layer"); !errdefs.IsNotFound(err) {
		t.Errorf("the layer is still there: %v", err)
	}
}
