package supervise

import (
	"errors"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"sync"
	"syscall"
)

// StartFunc starts cmd. The channel yields how it ended, once.
type StartFunc func(cmd *exec.Cmd) (<-chan syscall.WaitStatus, error)

// StartChild is the StartFunc of an ordinary parent. The child dies with it.
func StartChild(cmd *exec.Cmd) (<-chan syscall.WaitStatus, error) {
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Pdeathsig = syscall.SIGKILL
	started, exited := make(chan error), make(chan syscall.WaitStatus, 1)
	go func() {
		// The signal comes when the starting thread ends, so keep that thread.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		if started <- err; err != nil {
			return
		}
		_ = cmd.Wait()
		var status syscall.WaitStatus
		if cmd.ProcessState != nil {
			status, _ = cmd.ProcessState.Sys().(syscall.WaitStatus)
		}
		exited <- status
	}()
	return exited, <-started
}

// Reaper collects every child of PID 1, orphans included. A process that has
// one must start all its commands through it, with files as their streams.
type Reaper struct {
	mu      sync.Mutex
	waiters map[int]chan<- syscall.WaitStatus
}

// NewReaper starts collecting children, for the life of the process.
func NewReaper() *Reaper {
	r := &Reaper{waiters: map[int]chan<- syscall.WaitStatus{}}
	died := make(chan os.Signal, 1)
	signal.Notify(died, syscall.SIGCHLD)
	go func() {
		for range died {
			r.reap()
		}
	}()
	return r
}

// Start is a StartFunc.
func (r *Reaper) Start(cmd *exec.Cmd) (<-chan syscall.WaitStatus, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	exited := make(chan syscall.WaitStatus, 1)
	r.waiters[cmd.Process.Pid] = exited
	return exited, nil
}

func (r *Reaper) reap() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, syscall.WNOHANG, nil)
		if errors.Is(err, syscall.EINTR) {
			continue
		} else if pid <= 0 {
			return
		}
		if waiter, ok := r.waiters[pid]; ok {
			delete(r.waiters, pid)
			waiter <- status
		}
	}
}
