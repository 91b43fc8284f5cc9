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
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/leases"
	"github.com/containerd/containerd/v2/core/metadata"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/errdefs"
	"github.com/containerd/log"
	"github.com/containerd/platforms"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	bolt "go.etcd.io/bbolt"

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

func (s *Store) removeDamagedBlobs(ctx context.Context) error {
	sizes, err := s.blobSizes(ctx)
	if err != nil {
		return err
	}
	var damaged []digest.Digest
	if err := s.db.ContentStore().Walk(ctx, func(blob content.Info) error {
		if size, ok := sizes[blob.Digest]; !ok || size != blob.Size {
			log.G(ctx).Warnf("repair: the blob %s is missing or has the wrong size", blob.Digest)
			damaged = append(damaged, blob.Digest)
		}
		return nil
	}); err != nil || len(damaged) == 0 {
		return err
	}
	return s.removeBlobs(ctx, damaged)
}

// removeBlobs removes blobs, and first the images that they are part of.
func (s *Store) removeBlobs(ctx context.Context, blobs []digest.Digest) error {
	all, err := s.images().List(ctx)
	if err != nil {
		return err
	}
	var names []string
	for _, img := range all {
		if err := s.walk(ctx, img, func(part ocispec.Descriptor) error {
			if slices.Contains(blobs, part.Digest) {
				return errBadBlob
			}
			return nil
		}); errors.Is(err, errBadBlob) {
			names = append(names, img.Name)
		}
	}
	if err := s.removeImages(ctx, names); err != nil {
		return err
	}
	for _, blob := range blobs {
		// A load would take a file that is left for the blob.
		if err := errors.Join(s.blobs.Delete(ctx, blob), s.db.ContentStore().Delete(ctx, blob)); err != nil {
			return err
		}
	}
	return nil
}

var errBadBlob = errors.New("a blob is damaged or missing")

// walk visits the parts of an image that are for this machine, each before it
// is read, and ties them together for the garbage collector.
func (s *Store) walk(ctx context.Context, img images.Image, visit func(ocispec.Descriptor) error) error {
	cs, here := s.db.ContentStore(), platforms.Default()
	children := images.SetChildrenLabels(cs, func(ctx context.Context, part ocispec.Descriptor) ([]ocispec.Descriptor, error) {
		if err := visit(part); err != nil {
			return nil, err
		}
		return images.Children(ctx, cs, part)
	})
	return images.Walk(ctx, images.LimitManifests(images.FilterPlatforms(children, here), here, 1), img.Target)
}

func (s *Store) removeImages(ctx context.Context, names []string) error {
	for _, name := range names {
		log.G(ctx).Warnf("repair: the image %s is no longer whole, so it is removed", name)
		if err := s.images().Delete(ctx, name); err != nil && !errdefs.IsNotFound(err) {
			return err
		}
	}
	return nil
}

// restoreLoaded records anew each image of the catalog whose blobs are all
// there. It is unpacked when a pod needs it.
func (s *Store) restoreLoaded(ctx context.Context) error {
	missing, err := s.Catalog.Missing(ctx, s.images())
	if len(missing) == 0 {
		return err
	}
	manager := metadata.NewLeaseManager(s.db)
	lease, err := manager.Create(ctx, leases.WithRandomID(), leases.WithExpiration(time.Hour))
	if err != nil {
		return err
	}
	defer func() { _ = manager.Delete(ctx, lease) }() // It expires.
	ctx = leases.WithLease(ctx, lease.ID)
	for _, img := range missing {
		err := s.walk(ctx, img, func(part ocispec.Descriptor) error {
			if part.Digest.Validate() != nil || s.isCorrupt(ctx, part.Digest) {
				return errBadBlob
			}
			// The store finds that it has the blob, and reads none of it.
			return content.WriteBlob(ctx, s.db.ContentStore(), "restore-"+part.Digest.String(), strings.NewReader(""), part)
		})
		if errors.Is(err, errBadBlob) {
			log.G(ctx).Warnf("repair: the loaded image %s is lost", img.Name)
			continue
		} else if err == nil {
			_, err = s.images().Create(ctx, img)
		}
		if err != nil && !errdefs.IsAlreadyExists(err) {
			return fmt.Errorf("restore the image %s: %w", img.Name, err)
		}
		log.G(ctx).Warnf("repair: the loaded image %s is restored", img.Name)
	}
	return err
}

// removeStrayBlobs removes the files that have no record. Upstream would take
// one for the blob of its name, unchecked.
func (s *Store) removeStrayBlobs(ctx context.Context) error {
	// The builder keeps blobs in another namespace, and so may a pod that was given containerd's socket.
	var all []string
	if err := s.db.View(func(tx *bolt.Tx) (err error) {
		all, err = metadata.NewNamespaceStore(tx).List(ctx)
		return err
	}); err != nil {
		return err
	}
	stray, err := s.blobSizes(ctx)
	if err != nil {
		return err
	}
	for _, name := range all {
		if err := s.db.ContentStore().Walk(namespaces.WithNamespace(ctx, name), func(blob content.Info) error {
			delete(stray, blob.Digest)
			return nil
		}); err != nil {
			return err
		}
	}
	for blob := range stray {
		if err := s.blobs.Delete(ctx, blob); err != nil {
			return err
		}
	}
	return nil
}

// forgetLostSnapshots removes the records of the snapshots that the snapshotter
// does not know, which could be neither used nor made anew.
func (s *Store) forgetLostSnapshots(ctx context.Context) error {
	keys, err := s.snapshotKeys()
	if err != nil {
		return err
	}
	for _, key := range keys {
		if _, err = s.layers.Stat(ctx, key); errdefs.IsNotFound(err) {
			err = s.removeSnapshot(ctx, key)
		}
		if err != nil && !errdefs.IsNotFound(err) {
			return err
		}
	}
	return nil
}

// removeSnapshot removes a snapshot, and first those that were built on it.
func (s *Store) removeSnapshot(ctx context.Context, key string) error {
	children, err := s.snapshotKeys(key, "children")
	if err != nil {
		return err
	}
	for _, child := range children {
		err := s.removeSnapshot(ctx, child)
		if errdefs.IsNotFound(err) {
			// The garbage collector removes a snapshot, but not its parent's link to it.
			err = s.db.Update(func(tx *bolt.Tx) error {
				if links := s.snapshotBucket(tx, key, "children"); links != nil {
					return links.Delete([]byte(child))
				}
				return nil
			})
		}
		if err != nil {
			return err
		}
	}
	return s.layers.Remove(ctx, key)
}

// snapshotBucket returns a bucket at or below that of the snapshots, in the schema
// that package metadata documents, or nil.
func (s *Store) snapshotBucket(tx *bolt.Tx, below ...string) *bolt.Bucket {
	bucket := tx.Cursor().Bucket()
	for _, name := range append([]string{"v1", namespace, "snapshots", s.Snapshotter}, below...) {
		if bucket = bucket.Bucket([]byte(name)); bucket == nil {
			break
		}
	}
	return bucket
}

// snapshotKeys lists such a bucket. Upstream's own walk passes over lost snapshots.
func (s *Store) snapshotKeys(below ...string) (keys []string, _ error) {
	err := s.db.View(func(tx *bolt.Tx) error {
		bucket := s.snapshotBucket(tx, below...)
		if bucket == nil {
			return nil
		}
		return bucket.ForEach(func(key, _ []byte) error {
			keys = append(keys, string(key))
			return nil
		})
	})
	return keys, err
}
