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
// of all its containers. When a start runs out of time, or containerd is killed
// during one, it may find no container to delete, and then be refused the shutdown
// because now there is one. It never asks again.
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

// exitIfNeverStarted ends a shim whose bundle containerd has removed before started
// was called. Such a shim waits for ever to open its log, a FIFO in that bundle.
func exitIfNeverStarted() (started func()) {
	bundle, err := os.Getwd()
	done := make(chan struct{})
	go func() {
		for {
			select {
			case <-done:
				return
			case <-time.After(forgottenPeriod):
				if err != nil || gone(bundle) {
					os.Exit(1)
				}
			}
		}
	}()
	return func() { close(done) }
}

func gone(path string) bool {
	_, err := os.Lstat(path)
	return errors.Is(err, fs.ErrNotExist)
}
