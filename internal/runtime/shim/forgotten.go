package shim

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"slices"
	"time"
)

const forgottenPeriod = 10 * time.Second

// stopWhenForgotten ends the shim once containerd has removed its bundle and those
// of all its containers. When the kubelet gives up a start, containerd may find no
// container to delete, and then be refused the shutdown because now there is one.
// It never asks again.
func (s *service) stopWhenForgotten(ctx context.Context, bundle string, stop func()) {
	tick := time.NewTicker(forgottenPeriod)
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
		}
		s.mu.Lock()
		containers := slices.Collect(maps.Values(s.containers))
		s.mu.Unlock()
		if gone(bundle) && !slices.ContainsFunc(containers, func(c *container) bool { return !gone(c.bundle) }) {
			for _, c := range containers {
				c.kill(ctx)
			}
			stop()
			return
		}
	}
}

func gone(path string) bool {
	_, err := os.Lstat(path)
	return errors.Is(err, fs.ErrNotExist)
}
