package task

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/containerd/containerd/v2/core/runtime"
	"github.com/containerd/errdefs"

	"kelp/internal/node/runtime/shim"
)

// command is an exec in a container.
type command struct {
	process
	task *task
	spec []byte
	// first is done by Start, or by a Delete that comes instead.
	first sync.Once
}

// ID implements runtime.ExecProcess.
func (c *command) ID() string { return c.target.Exec }

// Start implements runtime.ExecProcess.
func (c *command) Start(ctx context.Context) error {
	err := fmt.Errorf("exec %s has been started or deleted: %w", c.ID(), errdefs.ErrFailedPrecondition)
	c.first.Do(func() {
		var pid int
		if pid, err = c.pod.Exec(ctx, c.target, c.spec, c.stdio); err != nil {
			c.neverRan()
			return
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		c.pid, c.started = pid, true
		// If the shim dies, the command ends with its container.
		go c.watch(context.WithoutCancel(ctx), func() { <-c.task.ended })
	})
	return err
}

// neverRan lets go of those who wait for the command. Its status is a shell's for one that it cannot run.
func (c *command) neverRan() { c.end(shim.Exit{Status: 126, Time: time.Now()}) }

// Delete implements runtime.ExecProcess.
func (c *command) Delete(ctx context.Context) (*runtime.Exit, error) {
	c.first.Do(c.neverRan)
	exit, err := c.delete(ctx)
	if shimIsGone(err) {
		exit, err = c.Wait(ctx)
	}
	if err == nil {
		c.task.execs.Delete(c.ID())
	}
	return exit, err
}
