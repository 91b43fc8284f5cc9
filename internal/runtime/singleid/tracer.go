package singleid

import (
	"errors"
	"fmt"
	"io"
	"math/bits"
	"runtime"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// TracerEntry is the first argument of a process that must call Trace.
const TracerEntry = "internal-move"

// errGone means that the tracee ended, which is no failure of the tracer.
var errGone = errors.New("the process has ended")

// attachedLine tells the shim that the execve may go ahead.
const attachedLine = "attached\n"

// Trace is the process that carries out one move. Its arguments are a thread
// that is about to start a program, and whether that must not run unless moved.
func Trace(args []string, out io.Writer) error {
	var t tracee
	var required bool
	if _, err := fmt.Sscan(strings.Join(args, " "), &t.pid, &required); err != nil {
		return err
	}
	runtime.LockOSThread()
	err := t.follow(required, out)
	if errors.Is(err, errGone) || errors.Is(err, unix.ESRCH) {
		return nil
	}
	return err
}

// tracee is a process under ptrace. It dies if the tracer exits without detaching.
type tracee struct {
	pid   int
	entry registers
}

func (t *tracee) follow(required bool, out io.Writer) error {
	if err := t.request(unix.PTRACE_SEIZE, unix.PTRACE_O_TRACEEXEC|unix.PTRACE_O_TRACESYSGOOD|unix.PTRACE_O_EXITKILL); err != nil {
		return fmt.Errorf("ptrace: %w", err)
	}
	if _, err := io.WriteString(out, attachedLine); err != nil {
		return err
	}
	if err := t.until(unix.PTRACE_CONT, func(s unix.WaitStatus) bool { return s.TrapCause() == unix.PTRACE_EVENT_EXEC }); err != nil {
		return err
	}
	if err := t.toSyscallStop(); err != nil {
		return err
	}
	if err := t.registers(unix.PTRACE_GETREGSET, &t.entry); errors.Is(err, errForeign) && !required {
		return errors.Join(err, unix.PtraceDetach(t.pid))
	} else if err != nil {
		return err
	}
	if err := t.borrow(t.enterNamespace); err != nil {
		return err
	}
	return unix.PtraceDetach(t.pid)
}

// enterNamespace moves the tracee, and leaves it the capabilities of a user who
// is not root: none, under the same bounding set.
func (t *tracee) enterNamespace() error {
	bounding := statusField(t.pid, "CapBnd", 16)
	fd, err := t.call("fetch the user namespace", unix.SYS_SETNS, uint64(askForNamespace), unix.CLONE_NEWUSER)
	if err != nil {
		return err
	}
	if _, err := t.call("setns", unix.SYS_SETNS, fd, unix.CLONE_NEWUSER); err != nil {
		return err
	}
	if _, err := t.call("close", unix.SYS_CLOSE, fd, 0); err != nil {
		return err
	}
	for gained := statusField(t.pid, "CapBnd", 16) &^ bounding; gained != 0; gained &= gained - 1 {
		if _, err := t.call("prctl", unix.SYS_PRCTL, unix.PR_CAPBSET_DROP, uint64(bits.TrailingZeros64(gained))); err != nil {
			return err
		}
	}
	// A header, and two empty sets of three masks, on the unused part of the stack.
	none := pack(unix.LINUX_CAPABILITY_VERSION_3, 0, 0, 0, 0, 0, 0, 0)
	address := t.entry.stack() - 256
	if _, err := unix.PtracePokeData(t.pid, uintptr(address), none); err != nil {
		return err
	}
	_, err = t.call("capset", unix.SYS_CAPSET, address, address+8)
	return err
}

// borrow runs f with a system call instruction at the program's entry point.
func (t *tracee) borrow(f func() error) error {
	at, original := uintptr(t.entry.PC()), make([]byte, len(syscallInstruction))
	if _, err := unix.PtracePeekText(t.pid, at, original); err != nil {
		return err
	}
	if _, err := unix.PtracePokeText(t.pid, at, syscallInstruction); err != nil {
		return err
	}
	if err := f(); err != nil {
		return err
	}
	if _, err := unix.PtracePokeText(t.pid, at, original); err != nil {
		return err
	}
	return t.registers(unix.PTRACE_SETREGSET, &t.entry)
}

// call makes the tracee run a system call with two arguments.
func (t *tracee) call(what string, number, a, b uint64) (uint64, error) {
	const restart = -512 // ERESTARTSYS: a signal came while the shim was asked.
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

func (t *tracee) toSyscallStop() error {
	if err := t.request(unix.PTRACE_SYSCALL, 0); err != nil {
		return err
	}
	return t.until(unix.PTRACE_SYSCALL, func(s unix.WaitStatus) bool { return s.StopSignal() == unix.SIGTRAP|0x80 })
}

// until waits for a stop, and lets signals have their effect meanwhile. After
// an execve there is no handler that could run.
func (t *tracee) until(resume uintptr, wanted func(unix.WaitStatus) bool) error {
	for {
		var status unix.WaitStatus
		// An execve gives a thread the ID of its process.
		pid, err := unix.Wait4(-1, &status, unix.WALL, nil)
		if errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil || !status.Stopped() {
			return errGone
		}
		switch t.pid = pid; {
		case wanted(status):
			return nil
		case status>>16 == 0:
			err = t.request(resume, uintptr(status.StopSignal()))
		case status.StopSignal() != unix.SIGTRAP: // Job control has stopped it.
			err = t.request(unix.PTRACE_LISTEN, 0)
		default:
			err = t.request(resume, 0)
		}
		if err != nil {
			return err
		}
	}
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
