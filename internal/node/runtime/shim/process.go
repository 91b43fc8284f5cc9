package shim

import (
	"errors"
	"os"

	"github.com/containerd/containerd/v2/pkg/sys/reaper"
	runc "github.com/containerd/go-runc"
	"golang.org/x/sys/unix"
)

// process is a container's first process, or a command in it. The shim is its parent.
type process struct {
	pid int
	// handle never reaches a later owner of the PID.
	handle  *os.Process
	streams *streams
	reaped  chan runc.Exit
	// exit is set once ended is closed.
	ended chan struct{}
	exit  Exit
}

// launch calls start to have the runtime start a process, and leave its PID in pidFile.
// The caller must then call await.
func launch(c *container, r request, stdio Stdio, pidFile string, start func(runc.IO, runc.ConsoleSocket) error) (*process, error) {
	p := &process{reaped: make(chan runc.Exit, 1), ended: make(chan struct{})}
	known := make(chan int, 1)
	defer close(known)
	go findExit(reaper.Default.Subscribe(), known, p.reaped)
	p.streams = &streams{keep: r.Op == opCreate, callerGone: r.callerGone, drained: make(chan struct{})}
	err := p.streams.connect(stdio, c.IOUID, c.IOGID, start)
	if err != nil {
		return nil, err
	}
	if p.pid, err = runc.ReadPidFile(pidFile); err == nil {
		p.handle, err = os.FindProcess(p.pid)
	}
	if err != nil {
		p.streams.close()
		return nil, err
	}
	known <- p.pid
	return p, nil
}

// findExit picks out the exit of the process whose PID comes on known, unless that is closed
// first. The process may end before the runtime has told its PID.
func findExit(exits chan runc.Exit, known <-chan int, found chan<- runc.Exit) {
	defer reaper.Default.Unsubscribe(exits)
	seen := map[int]runc.Exit{}
	for pid := 0; ; {
		select {
		case exit := <-exits:
			seen[exit.Pid] = exit
		case pid = <-known:
			if known = nil; pid == 0 {
				return
			}
		}
		if exit, ok := seen[pid]; ok {
			found <- exit
			return
		} else if pid != 0 {
			clear(seen)
		}
	}
}

// await reports the process's exit, after a call of cleanUp.
func (p *process) await(cleanUp func()) {
	exit := <-p.reaped
	cleanUp()
	p.streams.processEnded()
	p.exit = Exit{Status: exit.Status, Time: exit.Timestamp}
	close(p.ended)
	_ = p.handle.Release()
}

func (p *process) hasEnded() bool { return isClosed(p.ended) }

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func (p *process) signal(signal unix.Signal) error {
	err := p.handle.Signal(signal)
	if err != nil && (errors.Is(err, os.ErrProcessDone) || p.hasEnded()) {
		return ErrEnded
	}
	return err
}
