package shim

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/containerd/log"

	"kelp/internal/node/runtime/memlimit"
)

// memoryWatch is the watch over one container's memory limit.
type memoryWatch struct {
	once   sync.Once
	cancel context.CancelFunc
	kills  atomic.Uint64
}

// watchMemory begins the watch once the container has a limit, unless the
// kernel keeps it. As with a cgroup, the whole container is killed.
func (s *service) watchMemory(ctx context.Context, c *container) {
	if s.kernelCountsMemory() || c.memoryLimit.Load() == 0 {
		return
	}
	c.memoryWatch.once.Do(func() {
		ctx, c.memoryWatch.cancel = context.WithCancel(context.WithoutCancel(ctx))
		go func() {
			if memlimit.Watch(ctx, c.processes, c.memoryLimit.Load) {
				log.G(ctx).Infof("process %d and its container passed the memory limit of %d bytes", c.pid, c.memoryLimit.Load())
				c.memoryWatch.kills.Add(1)
				c.kill(ctx)
			}
		}()
	})
}

func (w *memoryWatch) end() {
	w.once.Do(func() {})
	if w.cancel != nil {
		w.cancel()
	}
}
