package podusers

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/containerd/log"
	"github.com/fsnotify/fsnotify"

	"kelp/internal/contract/idblock"
	"kelp/internal/contract/owners"
)

// updates shifts the files that the kubelet writes with the node's IDs when a
// ConfigMap, Secret or token changes: those of an update that began before the
// volume was shifted. It serves volumes that are not ID-mapped.
type updates struct {
	mu sync.Mutex
	// watcher is made at first need, since a user has few inotify instances.
	watcher *fsnotify.Watcher
	blocks  map[string]idblock.Block
}

// follow shifts a volume now, and after each change.
func (u *updates) follow(ctx context.Context, dir string, b idblock.Block) (err error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.watcher == nil {
		if u.watcher, err = fsnotify.NewWatcher(); err != nil {
			return fmt.Errorf("watch for updates (is fs.inotify.max_user_instances too low?): %w", err)
		}
		u.blocks = map[string]idblock.Block{}
		go u.run(context.WithoutCancel(ctx), u.watcher)
	}
	for old := range u.blocks {
		if _, err := os.Lstat(old); errors.Is(err, os.ErrNotExist) {
			delete(u.blocks, old)
		}
	}
	if err := u.watcher.Add(dir); err != nil {
		return fmt.Errorf("watch for updates (is fs.inotify.max_user_watches too low?): %w", err)
	}
	u.blocks[dir] = b
	return owners.Shift(dir, b)
}

// resume follows again the volumes of a pod that an earlier process followed.
func (u *updates) resume(ctx context.Context, podDir string, b idblock.Block) {
	for _, dir := range volumeDirs(podDir) {
		if kindOf(dir) == rewritten && owners.Shifted(dir, b) {
			if err := u.follow(ctx, dir, b); err != nil {
				log.G(ctx).WithError(err).Warnf("follow the updates of %s", dir)
			}
		}
	}
}

func (u *updates) run(ctx context.Context, watcher *fsnotify.Watcher) {
	for {
		select {
		case event, ok := <-watcher.Events:
			if !ok {
				return
			}
			// The kubelet fills a folder ..TIME, and then points ..data at it.
			if name := filepath.Base(event.Name); event.Has(fsnotify.Create) && (name == "..data" || !strings.HasPrefix(name, "..")) {
				u.shift(ctx, func(dir string) bool { return dir == filepath.Dir(event.Name) })
			}
		case _, ok := <-watcher.Errors:
			if !ok {
				return
			}
			u.shift(ctx, func(string) bool { return true }) // Events may be lost.
		}
	}
}

func (u *updates) shift(ctx context.Context, wanted func(dir string) bool) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for dir, b := range u.blocks {
		if !wanted(dir) {
			continue
		}
		if err := owners.Shift(dir, b); err != nil && !errors.Is(err, os.ErrNotExist) {
			log.G(ctx).WithError(err).Warn("give an updated volume to its pod")
		}
	}
}

func (u *updates) close() {
	u.mu.Lock()
	watcher := u.watcher
	u.mu.Unlock()
	if watcher != nil {
		watcher.Close()
	}
}
