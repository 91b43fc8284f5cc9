package relay

import (
	"sync"

	"golang.org/x/sys/unix"
)

// Pipes count against an allowance of 64 MiB that the user's other programs and
// pods share, so streams borrow from a few, and only while bytes are in flight.
const (
	MaxPipes  = 16
	idlePipes = 4
	pipeSize  = 1 << 20
)

type pipe struct{ r, w int }

type pipePool struct {
	mu   sync.Mutex
	idle []*pipe
	made int
}

// get returns an empty pipe, or nil if there is none to be had.
func (pp *pipePool) get() *pipe {
	pp.mu.Lock()
	defer pp.mu.Unlock()
	if n := len(pp.idle); n > 0 {
		p := pp.idle[n-1]
		pp.idle = pp.idle[:n-1]
		return p
	}
	var fds [2]int
	if pp.made == MaxPipes || unix.Pipe2(fds[:], unix.O_NONBLOCK|unix.O_CLOEXEC) != nil {
		return nil
	}
	pp.made++
	// A pipe that cannot grow still works, in smaller steps.
	_, _ = unix.FcntlInt(uintptr(fds[0]), unix.F_SETPIPE_SZ, pipeSize)
	return &pipe{fds[0], fds[1]}
}

func (pp *pipePool) put(p *pipe, empty bool) {
	pp.mu.Lock()
	defer pp.mu.Unlock()
	if empty && len(pp.idle) < idlePipes {
		pp.idle = append(pp.idle, p)
		return
	}
	pp.made--
	unix.Close(p.r)
	unix.Close(p.w)
}
