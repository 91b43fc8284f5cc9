package tracer

import (
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// restart is ERESTARTSYS, the result of a call that a signal has interrupted.
	restart     = -512
	syscallStop = unix.SIGTRAP | 0x80
)

// tracee is a thread under ptrace. Its methods fail with ESRCH once it has ended.
type tracee struct {
	pid int
	// entry is the state in which its program begins, during a move.
	entry registers
}

// call makes the tracee run a system call with two arguments.
func (t *tracee) call(what string, number, a, b uint64) (uint64, error) {
	for {
		r := t.entry
		r.setCall(number, a, b)
		if err := t.registers(unix.PTRACE_SETREGSET, &r); err != nil {
			return 0, err
		}
		for range 2 { // Into the call, and out of it.
			if err := t.toSyscallStop(); err != nil {
				return 0, err
			}
		}
		if err := t.registers(unix.PTRACE_GETREGSET, &r); err != nil {
			return 0, err
		}
		if value := r.result(); value >= 0 {
			return uint64(value), nil
		} else if value != restart {
			return 0, fmt.Errorf("%s: %w", what, unix.Errno(-value))
		}
	}
}

// toSyscallStop runs the tracee into or out of a call, and lets signals have their
// effect meanwhile. After an execve there is no handler that could run.
func (t *tracee) toSyscallStop() error {
	err := t.request(unix.PTRACE_SYSCALL, 0)
	for err == nil {
		var status unix.WaitStatus
		switch _, waitErr := unix.Wait4(t.pid, &status, unix.WALL, nil); {
		case errors.Is(waitErr, unix.EINTR):
		case waitErr != nil || !status.Stopped():
			return unix.ESRCH
		case status.StopSignal() == syscallStop:
			return nil
		case status>>16 == 0:
			err = t.request(unix.PTRACE_SYSCALL, uintptr(status.StopSignal()))
		case status.StopSignal() != unix.SIGTRAP: // Job control has stopped it.
			err = t.request(unix.PTRACE_LISTEN, 0)
		default:
			err = t.request(unix.PTRACE_SYSCALL, 0)
		}
	}
	return err
}

func (t *tracee) signalMask(request uintptr, mask *uint64) error {
	if _, _, errno := unix.Syscall6(unix.SYS_PTRACE, request, uintptr(t.pid), unsafe.Sizeof(*mask), uintptr(unsafe.Pointer(mask)), 0, 0); errno != 0 {
		return errno
	}
	return nil
}

func (t *tracee) request(request, data uintptr) error {
	if _, _, errno := unix.Syscall6(unix.SYS_PTRACE, request, uintptr(t.pid), 0, data, 0, 0); errno != 0 {
		return errno
	}
	return nil
}

var errForeign = errors.New("the program is a 32-bit one, and only a 64-bit one can be shown another user")

func (t *tracee) registers(request uintptr, r *registers) error {
	vector := unix.Iovec{Base: (*byte)(unsafe.Pointer(r)), Len: uint64(unsafe.Sizeof(*r))}
	if _, _, errno := unix.Syscall6(unix.SYS_PTRACE, request, uintptr(t.pid), unix.NT_PRSTATUS, uintptr(unsafe.Pointer(&vector)), 0, 0); errno != 0 {
		return errno
	}
	if vector.Len != uint64(unsafe.Sizeof(*r)) {
		return errForeign
	}
	return nil
}
