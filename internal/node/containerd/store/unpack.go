package store

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/leases"
	"github.com/containerd/containerd/v2/core/metadata"
	"github.com/containerd/containerd/v2/pkg/rootfs"
	"github.com/containerd/errdefs"
	"github.com/containerd/log"
	"github.com/containerd/platforms"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/identity"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	unpacker "kelp/internal/node/containerd/layer"
)

// repair unpacks a layer and those below it again, as far as they are flawed,
// and keeps them until release is called. A layer of no image, such as a copy
// for a pod's IDs, is only removed: its maker then makes it anew.
func (c *checking) repair(ctx context.Context, layer string) (release func(), err error) {
	c.repairs.Lock()
	defer c.repairs.Unlock()
	manager := metadata.NewLeaseManager(c.store.db)
	lease, err := manager.Create(ctx, leases.WithRandomID(), leases.WithExpiration(24*time.Hour))
	if err != nil {
		return nil, err
	}
	release = func() { _ = manager.Delete(ctx, lease) } // It expires.
	if err := c.unpackAgain(leases.WithLease(ctx, lease.ID), layer); err != nil {
		release()
		return nil, fmt.Errorf("unpack the image again: %w", err)
	}
	return release, nil
}

func (c *checking) unpackAgain(ctx context.Context, layer string) error {
	flaw, err := c.lowestFlaw(ctx, layer)
	if flaw == nil {
		return err // Another pod was quicker.
	}
	s, cs := c.store, c.store.db.ContentStore()
	from, err := s.sourceOf(ctx, layer)
	if err != nil {
		return err
	} else if from.diffIDs == nil {
		return s.discard(ctx, *flaw)
	}
	for i, chainID := range identity.ChainIDs(slices.Clone(from.diffIDs)) {
		if flaw, err = c.lowestFlaw(ctx, chainID.String()); err != nil {
			return err
		} else if flaw == nil {
			continue
		}
		if err := s.discard(ctx, *flaw); err != nil {
			return err
		}
		blob, ok := from.blobs[from.diffIDs[i]]
		if !ok {
			// A pull leaves out the blob of a layer that the node has.
			return errors.Join(errors.New("the node lacks one of its layers, so it must be pulled again"), s.removeImages(ctx, from.images))
		}
		diff := ocispec.Descriptor{MediaType: ocispec.MediaTypeImageLayer, Digest: from.diffIDs[i]}
		if _, err := rootfs.ApplyLayer(ctx, rootfs.Layer{Diff: diff, Blob: blob}, slices.Clone(from.diffIDs[:i]), c.syncing, unpacker.Applier{Content: cs}); err != nil {
			if s.isCorrupt(ctx, blob.Digest) {
				return errors.Join(fmt.Errorf("the blob %s is damaged, so the image must be loaded or pulled again", blob.Digest),
					s.removeBlobs(ctx, []digest.Digest{blob.Digest}))
			}
			return err
		}
	}
	for _, config := range from.configs {
		label := "containerd.io/gc.ref.snapshot." + s.Snapshotter
		if _, err := cs.Update(ctx, content.Info{Digest: config, Labels: map[string]string{label: layer}}, "labels."+label); err != nil {
			return err
		}
	}
	return nil
}

// discard removes a flawed layer with all that was built on it, and frees their space.
func (s *Store) discard(ctx context.Context, f flaw) error {
	if err := s.removeSnapshot(ctx, f.layer); errdefs.IsNotFound(err) {
		return nil
	} else if err != nil {
		return err
	}
	log.G(ctx).Warnf("repair: the layer %s %s, so it is made anew", f.layer, f.cause)
	_, err := s.db.GarbageCollect(ctx)
	return err
}

// source is what the node's images know of a layer.
type source struct {
	// diffIDs are the layer's and those of the layers below, the lowest first.
	diffIDs []digest.Digest
	// blobs are all layers' that the node has, by diff ID.
	blobs map[digest.Digest]ocispec.Descriptor
	// images have the layer, and configs are of those whose top it is.
	images  []string
	configs []digest.Digest
}

func (s *Store) sourceOf(ctx context.Context, layer string) (source, error) {
	from, cs := source{blobs: map[digest.Digest]ocispec.Descriptor{}}, s.db.ContentStore()
	all, err := s.images().List(ctx)
	for _, img := range all {
		// What fails here is no image that a pod could run.
		manifest, err := images.Manifest(ctx, cs, img.Target, platforms.Default())
		if err != nil {
			continue
		}
		blobs := slices.DeleteFunc(manifest.Layers, func(d ocispec.Descriptor) bool { return !images.IsLayerType(d.MediaType) })
		diffIDs, err := images.RootFS(ctx, cs, manifest.Config)
		if err != nil || len(diffIDs) != len(blobs) {
			continue
		}
		for i, blob := range blobs {
			if _, err := cs.Info(ctx, blob.Digest); err == nil {
				from.blobs[diffIDs[i]] = blob
			}
		}
		if i := slices.Index(identity.ChainIDs(slices.Clone(diffIDs)), digest.Digest(layer)); i >= 0 {
			from.diffIDs, from.images = diffIDs[:i+1], append(from.images, img.Name)
			if i == len(diffIDs)-1 && !slices.Contains(from.configs, manifest.Config.Digest) {
				from.configs = append(from.configs, manifest.Config.Digest)
			}
		}
	}
	return from, err
}
