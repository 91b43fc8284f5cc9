// Package store keeps containerd's images and layers whole. It syncs what
// containerd does not, finds what a crash or a careless hand has damaged, and
// rebuilds that from what is left.
//
// The blobs are the source of everything else. The databases are checked at
// each start, and so are the blobs' sizes. A layer's files are checked when
// the layer is first used.
package store

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/metadata"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/pkg/namespaces"

	"kelp/internal/node/containerd/image"
	"kelp/internal/sys/atomicfile"
)

const namespace = "k8s.io"

// Store is the root of one containerd. Call CheckFiles, Keep and Open, in that order.
type Store struct {
	Root, Snapshotter string
	Catalog           image.Catalog
	// Marks is a folder that lasts as long as the node runs.
	Marks string
	// PodsRun is set if containerd starts again under running pods.
	PodsRun bool

	blobs  content.Store
	db     *metadata.DB
	layers *checking
	// lostRecords is set if the main database was lost, and lostNames if the
	// catalog could not stand in for it.
	lostRecords, lostNames bool
}

func (s *Store) mainDB() string {
	return filepath.Join(s.Root, "io.containerd.metadata.v1.bolt", "meta.db")
}
func (s *Store) contentRoot() string {
	return filepath.Join(s.Root, "io.containerd.content.v1.content")
}
func (s *Store) blobsFolder() string { return filepath.Join(s.contentRoot(), "blobs") }

func (s *Store) snapshotterRoot() string {
	return filepath.Join(s.Root, "io.containerd.snapshotter.v1."+s.Snapshotter)
}
func (s *Store) snapshotFolders() string { return filepath.Join(s.snapshotterRoot(), "snapshots") }
func (s *Store) images() images.Store    { return metadata.NewImageStore(s.db) }

// Open makes containerd's records agree with its files. Nothing else may use
// db yet, least of all the garbage collector.
func (s *Store) Open(ctx context.Context, db *metadata.DB) error {
	ctx = namespaces.WithNamespace(ctx, namespace)
	s.db, s.lostNames = db, s.lostRecords && !s.Catalog.Exists()
	s.layers = &checking{syncing: syncing{db.Snapshotter(s.Snapshotter), s}}
	for _, step := range []func(context.Context) error{
		func(context.Context) error { return os.MkdirAll(s.Marks, 0o700) },
		func(ctx context.Context) error { return s.Catalog.Follow(ctx, s.images()) },
		s.endOldWork,
		s.removeDamagedBlobs,
		s.restoreLoaded,
		s.removeStrayBlobs,
		s.forgetLostSnapshots,
	} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}

// Layers is the snapshotter that everything must use in the place of upstream's.
func (s *Store) Layers() snapshots.Snapshotter { return s.layers }

// FindLoaded is image.FindLoaded among the pods' images.
func (s *Store) FindLoaded(ctx context.Context, ref string) (string, error) {
	ctx = namespaces.WithNamespace(ctx, namespace)
	name, err := image.FindLoaded(ctx, s.images(), ref)
	if name != "" || err != nil || !s.Catalog.Has(ref) {
		return name, err
	}
	// Something has removed it from containerd, behind kelp's back.
	if err := s.restoreLoaded(ctx); err != nil {
		return "", err
	}
	return image.FindLoaded(ctx, s.images(), ref)
}

// Rebuilt reports whether the main database was made anew, and so has no pulled images.
func (s *Store) Rebuilt() bool { return s.lostRecords }

// Lost names the loaded images that the node no longer has, until they are
// loaded again or removed. If more is set, there may be others.
func (s *Store) Lost(ctx context.Context) (names []string, more bool, _ error) {
	missing, err := s.Catalog.Missing(namespaces.WithNamespace(ctx, namespace), s.images())
	for _, img := range missing {
		names = append(names, img.Name)
	}
	return names, s.lostNames, err
}

// SyncFolders puts on disk the names of the folders and databases that
// containerd makes at its first start, of which it syncs only the content.
func (s *Store) SyncFolders() error {
	return each([]string{
		s.blobsFolder(), s.contentRoot(), s.snapshotterRoot(), filepath.Dir(s.mainDB()), s.Root, filepath.Dir(s.Root), filepath.Dir(string(s.Catalog)),
	}, atomicfile.SyncDir)
}

// endOldWork ends the leases of loads and pulls, none of which outlives containerd.
func (s *Store) endOldWork(ctx context.Context) error {
	manager := metadata.NewLeaseManager(s.db)
	all, err := manager.List(ctx, `labels."containerd.io/gc.expire"`)
	for _, lease := range all {
		err = errors.Join(err, manager.Delete(ctx, lease))
	}
	return err
}

var errBadBlob = errors.New("a blob is damaged or missing")
