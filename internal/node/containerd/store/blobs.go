package store

import (
	"context"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// Keep takes the store that has the blobs' content, and returns the one that
// containerd must use in its place.
func (s *Store) Keep(blobs content.Store) content.Store {
	s.blobs = blobs
	return sparing{blobs, s}
}

// sparing hides from the garbage collector the blobs of a loaded image that has been
// removed behind kelp's back, as by crictl. They are all that can bring it back.
type sparing struct {
	content.Store
	store *Store
}

func (s sparing) Walk(ctx context.Context, visit content.WalkFunc, filters ...string) error {
	missing, err := s.store.Catalog.Missing(namespaces.WithNamespace(ctx, namespace), s.store.images())
	if err != nil {
		return err
	}
	spared := map[digest.Digest]bool{}
	for _, img := range missing {
		_ = images.Walk(ctx, images.HandlerFunc(func(ctx context.Context, part ocispec.Descriptor) ([]ocispec.Descriptor, error) {
			spared[part.Digest] = true
			parts, _ := images.Children(ctx, s.Store, part) // It may be for another platform.
			return parts, nil
		}), img.Target)
	}
	return s.Store.Walk(ctx, func(blob content.Info) error {
		if spared[blob.Digest] {
			return nil
		}
		return visit(blob)
	}, filters...)
}

// blobSizes lists the blobs that exist, whatever the database says. Of two copies,
// the first is the one that is read.
func (s *Store) blobSizes(ctx context.Context) (map[digest.Digest]int64, error) {
	sizes := map[digest.Digest]int64{}
	return sizes, s.blobs.Walk(ctx, func(blob content.Info) error {
		if _, twice := sizes[blob.Digest]; !twice {
			sizes[blob.Digest] = blob.Size
		}
		return nil
	})
}

func (s *Store) isCorrupt(ctx context.Context, d digest.Digest) bool {
	blob, err := s.blobs.ReaderAt(ctx, ocispec.Descriptor{Digest: d})
	if err != nil {
		return errdefs.IsNotFound(err)
	}
	defer blob.Close()
	actual, err := d.Algorithm().FromReader(content.NewReader(blob))
	return err == nil && actual != d
}
