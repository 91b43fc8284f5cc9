package store

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/errdefs"
	"github.com/moby/locker"
	"github.com/opencontainers/go-digest"

	"kelp/internal/sys/atomicfile"
)

// The labels of a layer that was synced: its folder, and that tree's fingerprint.
const folderLabel, fingerprintLabel = "kelp/folder", "kelp/fingerprint"

// syncing is a snapshotter that puts a layer on disk before it records it.
// Upstream syncs only the record, so a power cut leaves a layer of empty files.
type syncing struct {
	snapshots.Snapshotter
	store *Store
}

func (s syncing) Commit(ctx context.Context, name, key string, opts ...snapshots.Opt) error {
	mounts, err := s.Mounts(ctx, key)
	if err != nil {
		return err
	}
	dir, err := writtenFolder(mounts)
	if err != nil {
		return err
	}
	t, err := readTree(dir)
	if err == nil {
		err = t.sync()
	}
	for above := filepath.Dir(dir); err == nil && strings.HasPrefix(above, s.store.snapshotFolders()); above = filepath.Dir(above) {
		err = atomicfile.SyncDir(above)
	}
	if err != nil {
		return fmt.Errorf("sync the layer: %w", err)
	}
	opts = append(slices.Clip(opts), snapshots.WithLabels(map[string]string{folderLabel: dir, fingerprintLabel: t.fingerprint}))
	if err := s.Snapshotter.Commit(ctx, name, key, opts...); err != nil || !forPods(ctx) {
		return err
	}
	return s.store.markWhole(name)
}

// forPods is false for another client of containerd, whose layers are its own affair.
func forPods(ctx context.Context) bool {
	name, _ := namespaces.Namespace(ctx)
	return name == namespace
}

// writtenFolder returns the folder that takes the writes to an active snapshot.
func writtenFolder(mounts []mount.Mount) (string, error) {
	for _, m := range mounts {
		if m.Type == "bind" {
			return m.Source, nil
		}
		for _, option := range m.Options {
			if dir, ok := strings.CutPrefix(option, "upperdir="); ok {
				return dir, nil
			}
		}
	}
	return "", fmt.Errorf("no folder of the mounts %v takes writes", mounts)
}

// checking is a snapshotter that builds on whole layers only. It looks at a
// layer when that is first used after the node's start, so the start pays nothing.
type checking struct {
	syncing
	// walks has a lock for each layer that is being looked at.
	walks   locker.Locker
	repairs sync.Mutex
}

func (c *checking) Prepare(ctx context.Context, key, parent string, opts ...snapshots.Opt) ([]mount.Mount, error) {
	return c.upon(ctx, parent, func() ([]mount.Mount, error) { return c.syncing.Prepare(ctx, key, parent, opts...) })
}

func (c *checking) View(ctx context.Context, key, parent string, opts ...snapshots.Opt) ([]mount.Mount, error) {
	return c.upon(ctx, parent, func() ([]mount.Mount, error) { return c.syncing.View(ctx, key, parent, opts...) })
}

func (c *checking) upon(ctx context.Context, layer string, create func() ([]mount.Mount, error)) ([]mount.Mount, error) {
	if !forPods(ctx) {
		return create()
	}
	flaw, err := c.lowestFlaw(ctx, layer)
	if err != nil {
		return nil, err
	}
	if flaw != nil {
		// A repair that outlasts the kubelet's patience is there for its next try.
		release, err := c.repair(context.WithoutCancel(ctx), layer)
		if err != nil {
			return nil, err
		}
		defer release()
	}
	return create()
}

// A flaw is why a layer cannot be used as it is.
type flaw struct{ layer, cause string }

// lowestFlaw looks at a layer and those below it, and returns nil if all are whole.
func (c *checking) lowestFlaw(ctx context.Context, layer string) (*flaw, error) {
	if layer == "" {
		return nil, nil
	}
	c.walks.Lock(layer)
	defer c.walks.Unlock(layer) //nolint:errcheck // It fails only for a name that is not locked.
	if _, err := os.Stat(c.store.wholeMark(layer)); err == nil {
		return nil, nil
	}
	info, err := c.Stat(ctx, layer)
	if errdefs.IsNotFound(err) {
		return &flaw{layer, "is not unpacked"}, nil
	} else if err != nil {
		return nil, err
	}
	if below, err := c.lowestFlaw(ctx, info.Parent); below != nil || err != nil {
		return below, err
	}
	dir := info.Labels[folderLabel]
	if dir == "" {
		return &flaw{layer, "was unpacked by a kelp that did not sync it"}, nil
	}
	t, err := readTree(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("check the layer %s: %w", layer, err)
	} else if err != nil || t.fingerprint != info.Labels[fingerprintLabel] {
		return &flaw{layer, "is damaged: a file of " + dir + " is missing or has changed its size"}, nil
	}
	return nil, c.store.markWhole(layer)
}

// wholeMark is the file that says that a layer was found whole. It outlasts
// containerd, as pods do, so a layer is never taken from under a running one.
func (s *Store) wholeMark(layer string) string {
	return filepath.Join(s.Marks, digest.FromString(layer).Encoded())
}

func (s *Store) markWhole(layer string) error { return os.WriteFile(s.wholeMark(layer), nil, 0o600) }
