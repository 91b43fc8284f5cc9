package task

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/containerd/containerd/v2/core/runtime"
	"github.com/containerd/errdefs"
	"github.com/containerd/log"
	"golang.org/x/sys/unix"

	"kelp/internal/node/runtime/shim"
)

// process is what a container's first process and a command in it have in common.
type process struct {
	pod    *pod
	target shim.Target
	stdio  shim.Stdio
	// exit is set once ended is closed.
	ended chan struct{}
	exit  shim.Exit

	mu      sync.Mutex
	pid     int
	started bool
}

// watch waits for the process's end. If the shim dies first, it calls destroy.
func (p *process) watch(ctx context.Context, destroy func()) {
	exit, err := p.pod.Wait(ctx, p.target)
	// Any other failure, such as a lack of descriptors, says nothing about the process.
	for err != nil && !errors.Is(err, shim.ErrEnded) && !shimIsGone(err) {
		time.Sleep(100 * time.Millisecond)
		exit, err = p.pod.Wait(ctx, p.target)
	}
	if err != nil {
		log.G(ctx).WithError(err).WithField("id", p.target.Container).Warn("wait for a process")
		destroy()
		exit = shim.Exit{Status: 128 + int(unix.SIGKILL), Time: time.Now()}
	}
	p.end(exit)
}

func shimIsGone(err error) bool {
	return errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, unix.ENOENT)
}

func (p *process) end(exit shim.Exit) {
	p.exit = exit
	close(p.ended)
}

// State implements runtime.Process. It does not wake the shim.
func (p *process) State(context.Context) (runtime.State, error) { return p.state(), nil }

func (p *process) state() runtime.State {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := runtime.State{
		Status: runtime.CreatedStatus, Pid: uint32(p.pid),
		Stdin: p.stdio.Stdin, Stdout: p.stdio.Stdout, Stderr: p.stdio.Stderr, Terminal: p.stdio.Terminal,
	}
	select {
	case <-p.ended:
		s.Status, s.ExitStatus, s.ExitedAt = runtime.StoppedStatus, uint32(p.exit.Status), p.exit.Time
	default:
		if p.started {
			s.Status = runtime.RunningStatus
		}
	}
	return s
}

// Wait implements runtime.Process.
func (p *process) Wait(ctx context.Context) (*runtime.Exit, error) {
	select {
	case <-p.ended:
		return &runtime.Exit{Pid: p.state().Pid, Status: uint32(p.exit.Status), Timestamp: p.exit.Time}, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// Kill implements runtime.Process.
func (p *process) Kill(ctx context.Context, signal uint32, all bool) error {
	if p.state().Pid == 0 {
		return fmt.Errorf("process not created: %w", errdefs.ErrFailedPrecondition)
	}
	err := p.pod.Signal(ctx, p.target, int(signal), all)
	if !errors.Is(err, shim.ErrEnded) && !shimIsGone(err) {
		return err
	}
	// A caller that hears of the end expects to find the process stopped.
	if _, err := p.Wait(ctx); err != nil {
		return err
	}
	return fmt.Errorf("%w: %w", shim.ErrEnded, errdefs.ErrNotFound)
}

// ResizePty implements runtime.Process.
func (p *process) ResizePty(ctx context.Context, size runtime.ConsoleSize) error {
	return p.pod.Resize(ctx, p.target, uint16(size.Width), uint16(size.Height))
}

// CloseIO implements runtime.Process.
func (p *process) CloseIO(ctx context.Context) error { return p.pod.CloseStdin(ctx, p.target) }

func (p *process) delete(ctx context.Context) (*runtime.Exit, error) {
	if p.state().Status == runtime.RunningStatus {
		return nil, fmt.Errorf("cannot delete a running process: %w", errdefs.ErrFailedPrecondition)
	} else if err := p.pod.Delete(ctx, p.target); err != nil {
		return nil, err
	}
	return p.Wait(ctx)
}
