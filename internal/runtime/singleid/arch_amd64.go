package singleid

import (
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

// architectures are all that this machine runs. A filter kills any other.
var architectures = []specs.Arch{specs.ArchX86_64, specs.ArchX86, specs.ArchX32}

// nativeNumber returns the number of a call. Of a 32-bit program's calls it
// knows only setns, and returns -1 for the others.
func nativeNumber(c call) int {
	const x32, setns386 = 0x40000000, 346
	switch {
	case c.arch == unix.AUDIT_ARCH_X86_64:
		return int(c.number &^ x32)
	case c.number == setns386:
		return unix.SYS_SETNS
	}
	return -1
}

var syscallInstruction = []byte{0x0f, 0x05}

type registers struct{ unix.PtraceRegs }

func (r *registers) setCall(number, a, b uint64) { r.Rax, r.Rdi, r.Rsi = number, a, b }
func (r *registers) result() int64               { return int64(r.Rax) }
func (r *registers) stack() uint64               { return r.Rsp }
