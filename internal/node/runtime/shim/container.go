package shim

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	goruntime "runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	runc "github.com/containerd/go-runc"
	"github.com/containerd/log"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"kelp/internal/node/runtime/intercept"
	"kelp/internal/node/runtime/limits"
	"kelp/internal/node/runtime/pidlimit"
	"kelp/internal/node/runtime/proctree"
	"kelp/internal/node/runtime/singleid"
)

// KillTimeout bounds the wait for killed processes, which can hang in the kernel.
const KillTimeout = 4 * time.Second

type container struct {
	Container
	first   *process
	execs   map[string]*process
	started atomic.Bool
	group   *proctree.Group
	ids     *singleid.Container
	calls   *intercept.Listener

	// deleting is held by delete, since containerd asks again if the first answer is late.
	deleting sync.Mutex
	deleted  bool
}

func (p *pod) create(ctx context.Context, r request) (_ int, err error) {
	p.creating.Lock()
	defer p.creating.Unlock()
	c := &container{Container: *r.Create, execs: map[string]*process{}}
	defer func() {
		if err != nil {
			err = errors.Join(err, p.delete(context.WithoutCancel(ctx), c))
			c.release() // Even if that failed, since no one will try again.
		}
	}()
	if err := p.takeCalls(ctx, c); err != nil {
		return 0, err
	}
	pidFile := filepath.Join(c.Bundle, "init.pid")
	c.first, err = launch(c, r, c.Stdio, pidFile, func(io runc.IO, console runc.ConsoleSocket) error {
		return p.runLogged("create", c, "", func(runtime *runc.Runc) error {
			// A user may have only 200 keys, and each container would take one for its keyring.
			options := &runc.CreateOpts{IO: io, ConsoleSocket: console, PidFile: pidFile, NoNewKeyring: true, Detach: c.Pause}
			if c.Pause {
				_, err := runtime.Run(ctx, c.ID, c.Bundle, options)
				return err
			}
			return runtime.Create(ctx, c.ID, c.Bundle, options)
		})
	})
	if err != nil {
		return 0, err
	}
	// runc widens each process's affinity to every CPU, counting on a cpuset cgroup to narrow
	// it again, which here would break out of a taskset or a batch job's allocation.
	if err = errors.Join(p.cpus.Confine(c.first.pid), pidlimit.SetPIDMax(c.first.pid, c.PIDMax)); err == nil {
		c.group, err = p.tree.Add(c.first.pid)
	}
	// The kernel ends the other processes only of a container with a PID namespace of its own.
	go c.first.await(func() { c.kill(ctx) })
	if err != nil {
		return 0, err
	} else if isClosed(r.callerGone) {
		return 0, errCallerGone
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.containers[c.ID] = c
	return c.first.pid, nil
}

func (p *pod) start(ctx context.Context, c *container) error {
	if !c.Pause {
		if err := p.run("start", func(r *runc.Runc) error { return r.Start(ctx, c.ID) }); err != nil {
			return err
		}
	}
	c.started.Store(true)
	return nil
}

func (p *pod) exec(ctx context.Context, c *container, r request) (int, error) {
	id := r.Target.Exec
	var command specs.Process
	if err := json.Unmarshal(r.Process, &command); err != nil {
		return 0, fmt.Errorf("read the process: %w", err)
	} else if c.first.hasEnded() {
		return 0, errors.New("cannot exec in a stopped container")
	}
	c.ids.FitProcess(&command)
	pidlimit.Cap(&command, c.MaxProcesses)
	cpus := limits.CPUsOf(c.Bundle)
	if cpus == nil {
		cpus = p.cpus
	}
	command.ExecCPUAffinity = &specs.CPUAffinity{Initial: cpus.String()}
	if len(cpus) < len(p.cpus) {
		// An older crun ignores the affinity in a process's spec, and passes on its own.
		goruntime.LockOSThread()
		defer goruntime.UnlockOSThread()
		_ = cpus.ConfineThread(0) // The monitor reports a host on which this fails.
		defer func() { _ = p.cpus.ConfineThread(0) }()
	}
	pidFile := filepath.Join(c.Bundle, id+".pid")
	process, err := launch(c, r, *r.Stdio, pidFile, func(io runc.IO, console runc.ConsoleSocket) error {
		return p.runLogged("exec", c, id, func(runtime *runc.Runc) error {
			return runtime.Exec(ctx, c.ID, command, &runc.ExecOpts{IO: io, ConsoleSocket: console, PidFile: pidFile, Detach: true})
		})
	})
	if err != nil {
		return 0, err
	}
	// Its PID file would stay for as long as the container does.
	go process.await(func() { _ = unix.Unlink(pidFile) })
	p.mu.Lock()
	defer p.mu.Unlock()
	c.execs[id] = process
	return process.pid, nil
}

// delete also undoes a part of create.
func (p *pod) delete(ctx context.Context, c *container) error {
	c.deleting.Lock()
	defer c.deleting.Unlock()
	if c.deleted {
		return nil
	} else if c.first != nil {
		_ = c.first.signal(unix.SIGKILL) // It has usually ended.
		c.kill(ctx)
		c.first.streams.finish()
	}
	if err := p.run("delete", func(r *runc.Runc) error { return r.Delete(ctx, c.ID, &runc.DeleteOpts{Force: true}) }); err != nil {
		return err
	}
	p.mu.Lock()
	execs := slices.Collect(maps.Values(c.execs))
	delete(p.containers, c.ID)
	p.mu.Unlock()
	for _, process := range execs {
		go process.streams.finish() // Its reader may be a containerd that has gone.
	}
	c.release()
	return nil
}

// release lets go of what the shim holds for a container.
func (c *container) release() {
	if c.deleted {
		return
	} else if c.group != nil {
		c.group.Close()
	}
	c.calls.Close()
	c.ids.Close()
	c.deleted = true
}

func (c *container) kill(ctx context.Context) {
	if c.group == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), KillTimeout)
	defer cancel()
	if err := c.group.Kill(ctx); err != nil {
		log.G(ctx).WithError(err).Warn("kill the container's processes")
	}
}

func (c *container) signalOthers(signal unix.Signal) {
	for _, pid := range c.group.PIDs() {
		if pid != c.first.pid {
			_ = unix.Kill(pid, signal) // It may have ended.
		}
	}
}
