package tracer

import "golang.org/x/sys/unix"

var syscallInstruction = []byte{0x0f, 0x05}

type registers struct{ unix.PtraceRegs }

func (r *registers) setCall(number, a, b uint64) { r.Rax, r.Rdi, r.Rsi = number, a, b }
func (r *registers) result() int64               { return int64(r.Rax) }
func (r *registers) firstArgument() uint64       { return r.Rdi }
func (r *registers) stack() uint64               { return r.Rsp }

// interrupted returns the call that a signal has just interrupted, or -1.
func (t *tracee) interrupted(r *registers) int {
	if r.result() != restart {
		return -1
	}
	return int(int64(r.Orig_rax))
}
