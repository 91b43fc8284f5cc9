package tracer

import (
	"encoding/binary"
	"errors"
	"math/bits"

	"golang.org/x/sys/unix"
)

// AskForNamespace is the descriptor with which a process that is being moved
// calls setns, to get that of its namespace in return.
const AskForNamespace = ^uint32(0)

// move takes a process that has just started a program into its user namespace,
// and lets go of it. One that is left halfway is killed.
func (t *tracee) move(required bool) error {
	err := t.request(unix.PTRACE_SETOPTIONS, unix.PTRACE_O_TRACESYSGOOD|unix.PTRACE_O_EXITKILL)
	if err == nil {
		err = t.toSyscallStop()
	}
	if err == nil {
		err = t.registers(unix.PTRACE_GETREGSET, &t.entry)
	}
	if err == nil {
		err = t.borrow(t.enterNamespace)
	}
	if err == nil || (errors.Is(err, errForeign) && !required) {
		return errors.Join(err, unix.PtraceDetach(t.pid))
	} else if !errors.Is(err, unix.ESRCH) {
		_ = unix.Kill(t.pid, unix.SIGKILL)
	}
	return err
}

// enterNamespace moves the tracee, and leaves it the capabilities of a user who
// is not root: none, under the same bounding set.
func (t *tracee) enterNamespace() error {
	bounding := Status(t.pid, "CapBnd", 16)
	fd, err := t.call("fetch the user namespace", unix.SYS_SETNS, uint64(AskForNamespace), unix.CLONE_NEWUSER)
	if err != nil {
		return err
	}
	if _, err := t.call("setns", unix.SYS_SETNS, fd, unix.CLONE_NEWUSER); err != nil {
		return err
	}
	if _, err := t.call("close", unix.SYS_CLOSE, fd, 0); err != nil {
		return err
	}
	for gained := Status(t.pid, "CapBnd", 16) &^ bounding; gained != 0; gained &= gained - 1 {
		if _, err := t.call("prctl", unix.SYS_PRCTL, unix.PR_CAPBSET_DROP, uint64(bits.TrailingZeros64(gained))); err != nil {
			return err
		}
	}
	// A header, and two empty sets of three masks, on the unused part of the stack.
	none := make([]byte, 8*4)
	binary.NativeEndian.PutUint32(none, unix.LINUX_CAPABILITY_VERSION_3)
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
