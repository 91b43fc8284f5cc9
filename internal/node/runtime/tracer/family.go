package tracer

import (
	"errors"
	"slices"

	"golang.org/x/sys/unix"
)

// family is a traced process, with its children that have not started another program.
type family struct {
	*server
	guarded []int
	held    map[int]*hold
}

// hold is the state of a thread whose signals are blocked while it repeats a call.
type hold struct {
	ownMask uint64
	entered bool
}

// follow returns when no tracee is left.
func (f *family) follow() {
	const own = unix.WALL | unix.WNOTHREAD
	for {
		// Only look at first: a signal whose stop was collected is lost if the tracer leaves.
		if err := unix.Waitid(unix.P_ALL, 0, nil, unix.WEXITED|unix.WSTOPPED|unix.WNOWAIT|own, nil); errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil {
			return
		}
		f.addBusy(1)
		var status unix.WaitStatus
		if pid, _ := unix.Wait4(-1, &status, unix.WNOHANG|own, nil); pid > 0 {
			_ = f.handle(&tracee{pid: pid}, status) // It was killed, which the next wait reports.
		}
		f.addBusy(-1)
	}
}

func (f *family) handle(t *tracee, status unix.WaitStatus) error {
	signal := status.StopSignal()
	switch event := status >> 16; {
	case !status.Stopped():
		f.forget(t)
		return nil
	case event == unix.PTRACE_EVENT_EXEC:
		return f.started(t)
	case event != 0 && signal != unix.SIGTRAP: // Job control has stopped it.
		return t.request(unix.PTRACE_LISTEN, 0)
	case event != 0:
		signal = 0
	case signal == syscallStop:
		if h := f.held[t.pid]; h != nil && !h.entered {
			h.entered = true
		} else {
			f.release(t, t.pid)
		}
		signal = 0
	case isFatalFault(t, signal):
		// The kernel lets no fault kill a traced PID 1, which would repeat it for ever.
		f.forget(t)
		return t.request(unix.PTRACE_DETACH, uintptr(signal))
	default:
		f.holdIfInterrupted(t)
	}
	if f.held[t.pid] != nil {
		return t.request(unix.PTRACE_SYSCALL, uintptr(signal))
	}
	return t.request(unix.PTRACE_CONT, uintptr(signal))
}

// holdIfInterrupted blocks all signals of a thread that was in a guarded call. The
// kernel then queues this signal again, and repeats the call since no handler ran.
func (f *family) holdIfInterrupted(t *tracee) {
	var r registers
	if f.held[t.pid] != nil || t.registers(unix.PTRACE_GETREGSET, &r) != nil {
		return
	} else if call := t.interrupted(&r); !slices.Contains(f.guarded, call) || waitsForPeer(t, call, int(int32(r.firstArgument()))) {
		return
	}
	h, all := &hold{}, ^uint64(0)
	if t.signalMask(unix.PTRACE_GETSIGMASK, &h.ownMask) == nil && t.signalMask(unix.PTRACE_SETSIGMASK, &all) == nil {
		f.held[t.pid] = h
		f.addBusy(1)
	}
}

// waitsForPeer reports whether a call is on a socket that blocks. It may last for ever, and so signals must end it.
func waitsForPeer(t *tracee, call, fd int) bool {
	return slices.Contains([]int{unix.SYS_CONNECT, unix.SYS_ACCEPT, unix.SYS_ACCEPT4, unix.SYS_SENDTO, unix.SYS_SENDMSG, unix.SYS_SENDMMSG}, call) &&
		OpenFlags(t.pid, fd)&unix.O_NONBLOCK == 0
}

// release ends the hold that began when the tracee had the given ID, if there is one.
func (f *family) release(t *tracee, id int) {
	if h := f.held[id]; h != nil {
		_ = t.signalMask(unix.PTRACE_SETSIGMASK, &h.ownMask) // It may have ended.
		delete(f.held, id)
		f.addBusy(-1)
	}
}

func (f *family) forget(t *tracee) {
	f.release(t, t.pid)
	f.endMove(t.pid, func(request) error { return nil })
}

// started lets go of a process that has started a program, and so has no handlers.
func (f *family) started(t *tracee) error {
	// An execve gives a thread the ID of its process, and ends the thread that had it.
	message, err := unix.PtraceGetEventMsg(t.pid)
	if err != nil {
		return err
	}
	former := int(message)
	if former != t.pid {
		f.forget(t)
	}
	f.release(t, former)
	if f.endMove(former, func(r request) error { return t.move(r.Required) }) {
		return nil
	}
	return unix.PtraceDetach(t.pid)
}

func isFatalFault(t *tracee, signal unix.Signal) bool {
	return slices.Contains([]unix.Signal{unix.SIGSEGV, unix.SIGBUS, unix.SIGILL, unix.SIGFPE}, signal) &&
		Status(t.pid, "SigCgt", 16)&(1<<(signal-1)) == 0
}
