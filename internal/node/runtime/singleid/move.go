package singleid

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"

	"github.com/containerd/log"
	"golang.org/x/sys/unix"

	"kelp/internal/node/runtime/intercept"
	"kelp/internal/node/runtime/tracer"
)

// A move takes a process into another user namespace, after an execve and
// before the program's first instruction. Only then is it sure to have one
// thread, as setns demands. A move lasts until an execve of its thread
// succeeds, since signals restart the call and a search of PATH repeats it.
type move struct {
	pid int
	// verdict is the answer to the thread's execve, once decided is closed.
	verdict intercept.Answer
	decided chan struct{}
}

// moveOf returns the move of a thread, which it begins if there is none.
func (c *Container) moveOf(ctx context.Context, thread int, who creds) *move {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.moving[thread] == nil {
		c.moving[thread] = &move{pid: int(tracer.Status(thread, "Tgid", 10)), decided: make(chan struct{})}
		go c.carryOut(ctx, c.moving[thread], thread, who)
	}
	return c.moving[thread]
}

func (c *Container) carryOut(ctx context.Context, m *move, thread int, who creds) {
	// A container that asked not to be root must not run as root. A program
	// that drops root by itself still gets its IDs from emulate.
	required := c.user.UID != 0
	podLog := io.Discard
	if required {
		if f, err := os.OpenFile(procPath(thread, "fd/2"), os.O_WRONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0); err == nil {
			defer f.Close()
			podLog = f
		}
	}
	var once sync.Once
	decide := func(a intercept.Answer) { once.Do(func() { m.verdict = a; close(m.decided) }) }

	// As an execve does, so that the program cannot take root back.
	who.uids.saved, who.gids.saved = who.uids.effective, who.gids.effective
	_, err := c.namespaces.showing(who.uids.effective, who.gids.effective)
	if err == nil {
		err = c.table.set(thread, who)
	}
	if err == nil {
		err = c.tracer.Move(thread, required, func() { decide(proceed) })
	}
	if err != nil && !errors.Is(err, unix.ESRCH) {
		err = fmt.Errorf("run as user %d on a node with a single ID: %w", who.uids.effective, err)
		log.G(ctx).Warn(err)
		_, _ = fmt.Fprintln(podLog, "kelp:", err)
	}
	if required {
		decide(intercept.Outcome(unix.EPERM))
	}
	decide(proceed)
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.moving, thread)
}

// setns lets a process that is being moved into its namespace, and holds all
// others to the pod's profile.
func (c *Container) setns(call intercept.Call) intercept.Answer {
	ours := uint32(call.Args[1]) == unix.CLONE_NEWUSER && c.isMoving(call.Thread) && c.namespaces.place(call.Thread) == inNode
	switch {
	case ours && uint32(call.Args[0]) == tracer.AskForNamespace:
		fd, err := c.giveNamespace(call)
		if err != nil {
			return intercept.Outcome(err)
		}
		return intercept.Result(int64(fd))
	case ours || c.allowSetns:
		return proceed
	}
	return intercept.Outcome(unix.EPERM)
}

func (c *Container) isMoving(pid int) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, m := range c.moving {
		if m.pid == pid {
			return true
		}
	}
	return false
}

func (c *Container) giveNamespace(call intercept.Call) (int, error) {
	who, err := c.table.get(call.Thread)
	if err != nil {
		return 0, err
	}
	namespace, err := c.namespaces.showing(who.uids.effective, who.gids.effective)
	if err != nil {
		return 0, err
	}
	return call.Give(namespace)
}
