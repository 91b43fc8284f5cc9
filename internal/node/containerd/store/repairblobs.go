package store

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/leases"
	"github.com/containerd/containerd/v2/core/metadata"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/errdefs"
	"github.com/containerd/log"
	"github.com/containerd/platforms"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	bolt "go.etcd.io/bbolt"
)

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
