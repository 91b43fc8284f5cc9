package tracer

import (
	"bytes"

	"golang.org/x/sys/unix"
)

var syscallInstruction = []byte{0x01, 0x00, 0x00, 0xd4}

type registers struct{ unix.PtraceRegs }

func (r *registers) setCall(number, a, b uint64) { r.Regs[8], r.Regs[0], r.Regs[1] = number, a, b }
func (r *registers) result() int64               { return int64(r.Regs[0]) }
func (r *registers) firstArgument() uint64       { return r.Regs[0] }
func (r *registers) stack() uint64               { return r.Sp }

// interrupted returns the call that a signal has just interrupted, or -1. The
// kernel has wound the thread back to the call's instruction by now.
func (t *tracee) interrupted(r *registers) int {
	next := make([]byte, len(syscallInstruction))
	if _, err := unix.PtracePeekText(t.pid, uintptr(r.PC()), next); err != nil || !bytes.Equal(next, syscallInstruction) {
		return -1
	}
	return int(r.Regs[8])
}
