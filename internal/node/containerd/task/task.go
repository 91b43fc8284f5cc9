package task

import (
	"context"
	"fmt"
	"sync"

	"github.com/containerd/containerd/v2/core/runtime"
	"github.com/containerd/containerd/v2/pkg/protobuf/types"
	"github.com/containerd/errdefs"

	"kelp/internal/node/runtime/shim"
)

// task is a container that has been created.
type task struct {
	process
	manager *Manager
	cgroup  string
	// execs holds each *command by its ID.
	execs sync.Map
}

func newTask(ctx context.Context, m *Manager, p *pod, c shim.Created) *task {
	t := &task{manager: m, cgroup: c.Cgroup, process: process{
		pod: p, target: shim.Target{Container: c.ID}, stdio: c.Stdio, ended: make(chan struct{}), pid: c.PID, started: c.Started,
	}}
	if c.Exit != nil {
		t.end(*c.Exit)
	} else {
		go t.watch(ctx, func() { m.destroy(ctx, c.ID) })
	}
	return t
}

// ID implements runtime.Task.
func (t *task) ID() string { return t.target.Container }

// Namespace implements runtime.Task.
func (t *task) Namespace() string { return Namespace }

// PID implements runtime.Task.
func (t *task) PID(context.Context) (uint32, error) { return t.state().Pid, nil }

// Start implements runtime.Task.
func (t *task) Start(ctx context.Context) error {
	if err := t.pod.Start(ctx, t.ID()); err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.started = true
	return nil
}

// Pids implements runtime.Task.
func (t *task) Pids(ctx context.Context) (all []runtime.ProcessInfo, _ error) {
	pids, err := t.pod.PIDs(ctx, t.ID())
	for _, pid := range pids {
		all = append(all, runtime.ProcessInfo{Pid: uint32(pid)})
	}
	return all, err
}

// Exec implements runtime.Task. The shim hears of the command only when it starts.
func (t *task) Exec(_ context.Context, id string, opts runtime.ExecOpts) (runtime.ExecProcess, error) {
	if t.state().Status == runtime.StoppedStatus {
		return nil, fmt.Errorf("cannot exec in a stopped container: %w", errdefs.ErrFailedPrecondition)
	}
	c := &command{task: t, spec: opts.Spec.GetValue(), process: process{
		pod: t.pod, target: shim.Target{Container: t.ID(), Exec: id}, stdio: shim.Stdio(opts.IO), ended: make(chan struct{}),
	}}
	if _, taken := t.execs.LoadOrStore(id, c); taken {
		return nil, fmt.Errorf("exec %s: %w", id, errdefs.ErrAlreadyExists)
	}
	return c, nil
}

// Process implements runtime.Task.
func (t *task) Process(_ context.Context, id string) (runtime.ExecProcess, error) {
	if c, ok := t.execs.Load(id); ok {
		return c.(*command), nil
	}
	return nil, fmt.Errorf("exec %s: %w", id, errdefs.ErrNotFound)
}

// errCheckpoint answers the three calls that CRI makes only for a checkpoint, which needs the host's root.
var errCheckpoint = fmt.Errorf("a rootless node cannot checkpoint a container: %w", errdefs.ErrNotImplemented)

// Pause implements runtime.Task.
func (t *task) Pause(context.Context) error { return errCheckpoint }

// Resume implements runtime.Task.
func (t *task) Resume(context.Context) error { return errCheckpoint }

// Checkpoint implements runtime.Task.
func (t *task) Checkpoint(context.Context, string, *types.Any) error { return errCheckpoint }
