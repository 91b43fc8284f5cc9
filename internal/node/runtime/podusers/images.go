package podusers

import (
	"context"
	"crypto/rand"
	"fmt"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/containerd/containerd/v2/core/leases"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/errdefs"
	"github.com/containerd/log"
	"github.com/moby/locker"

	"kelp/internal/contract/idblock"
	"kelp/internal/contract/owners"
)

// copyLife is how long a new copy of an image is kept even if no container uses it.
const copyLife = 10 * time.Minute

// snapshotter makes the roots of containers with user namespaces. Upstream
// would ID-map an image's layers, which lie on the host's disk and so cannot be.
// Here package remap maps the overlay above them, or where the kernel is too old for
// that, each block gets a copy of the image.
type snapshotter struct {
	snapshots.Snapshotter
	kernel *kernel
	leases leases.Manager
	copies *locker.Locker
	// owners has the IDs in each image that a small block has needed.
	owners *sync.Map
}

// Snapshotter returns upstream fitted for pods with user namespaces.
func (m *Manager) Snapshotter(upstream snapshots.Snapshotter, leases leases.Manager) snapshots.Snapshotter {
	m.images = snapshotter{upstream, m.kernel, leases, locker.New(), &sync.Map{}}
	return m.images
}

// Prepare makes a container's root, or an image volume, whose key is a path.
func (s snapshotter) Prepare(ctx context.Context, key, parent string, opts ...snapshots.Opt) ([]mount.Mount, error) {
	p := podIn(ctx)
	var wantsBlock snapshots.Info
	for _, opt := range opts {
		if err := opt(&wantsBlock); err != nil {
			return nil, err
		}
	}
	if p == nil || (wantsBlock.Labels[snapshots.LabelSnapshotUIDMapping] == "" && !p.annotated) {
		return s.Snapshotter.Prepare(ctx, key, parent, opts...)
	}
	if p.block.Low > 0 && p.sandbox != "" && parent != "" {
		ids, err := s.ownersOf(ctx, parent)
		if err != nil {
			return nil, err
		} else if err := p.require(ids); err != nil {
			return nil, err
		}
	}
	opts = append(slices.Clip(opts), func(info *snapshots.Info) error {
		delete(info.Labels, snapshots.LabelSnapshotUIDMapping)
		delete(info.Labels, snapshots.LabelSnapshotGIDMapping)
		return nil
	})
	if cause := s.kernel.mapsImages(); cause != nil || (filepath.IsAbs(key) && !p.mapsMounts) {
		var err error
		// A copy that outlasts the kubelet's patience is there for its next try.
		if parent, err = s.copyFor(context.WithoutCancel(ctx), parent, p.block, cause); err != nil {
			return nil, err
		}
	}
	return s.Snapshotter.Prepare(ctx, key, parent, opts...)
}

// ownersOf returns the users and groups that own an image's files.
func (s snapshotter) ownersOf(ctx context.Context, image string) (ids []uint32, err error) {
	s.copies.Lock(image)
	defer s.copies.Unlock(image) //nolint:errcheck // It fails only for a name that is not locked.
	if known, ok := s.owners.Load(image); ok {
		return known.([]uint32), nil
	}
	lease, err := s.leases.Create(ctx, leases.WithRandomID(), leases.WithExpiration(copyLife))
	if err != nil {
		return nil, err
	}
	// The garbage collector then removes the view.
	defer s.leases.Delete(ctx, lease) //nolint:errcheck // It also expires.
	mounts, err := s.View(leases.WithLease(ctx, lease.ID), "owners-"+rand.Text(), image)
	if err == nil {
		err = mount.WithReadonlyTempMount(ctx, mounts, func(root string) (err error) {
			ids, err = owners.IDs(root)
			return err
		})
	}
	if err != nil {
		return nil, fmt.Errorf("read the owners of the image's files: %w", err)
	}
	s.owners.Store(image, ids)
	return ids, nil
}

// copyFor returns the name of a snapshot with an image's files shifted into b.
func (s snapshotter) copyFor(ctx context.Context, image string, b idblock.Block, cause error) (string, error) {
	name := fmt.Sprintf("%s-ids-%d-%d-%d", image, b.UID, b.GID, b.Size)
	if b.Low > 0 {
		name += "-" + hash(b.High)
	}
	s.copies.Lock(name)
	defer s.copies.Unlock(name) //nolint:errcheck // It fails only for a name that is not locked.
	if _, err := s.Stat(ctx, name); !errdefs.IsNotFound(err) {
		return name, err
	}
	start, draft := time.Now(), name+"-"+rand.Text()
	mounts, err := s.Snapshotter.Prepare(ctx, draft, image)
	if err != nil {
		return "", err
	}
	err = mount.WithTempMount(ctx, mounts, func(root string) error { return owners.Shift(root, b) })
	var lease leases.Lease
	if err == nil {
		lease, err = s.leases.Create(ctx, leases.WithRandomID(), leases.WithExpiration(copyLife))
	}
	if err == nil {
		err = s.Commit(leases.WithLease(ctx, lease.ID), name, draft)
	}
	if err != nil {
		_ = s.Remove(ctx, draft) // Or else the garbage collector does.
		return "", fmt.Errorf("copy the image for the pod's IDs: %w", err)
	}
	log.G(ctx).WithField("cause", cause).Infof("copied image %s for the IDs %v in %v", image, b, time.Since(start))
	return name, nil
}
