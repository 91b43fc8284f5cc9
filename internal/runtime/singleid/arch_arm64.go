package singleid

import (
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

// architectures are all that this machine runs. A filter kills any other.
var architectures = []specs.Arch{specs.ArchAARCH64, specs.ArchARM}

// nativeNumber returns the number of a call. Of a 32-bit program's calls it
// knows only setns, and returns -1 for the others.
func nativeNumber(c call) int {
	const setnsARM = 375
	switch {
	case c.arch == unix.AUDIT_ARCH_AARCH64:
		return int(c.number)
	case c.number == setnsARM:
		return unix.SYS_SETNS
	}
	return -1
}

var syscallInstruction = []byte{0x01, 0x00, 0x00, 0xd4}

type registers struct{ unix.PtraceRegs }

func (r *registers) setCall(number, a, b uint64) { r.Regs[8], r.Regs[0], r.Regs[1] = number, a, b }
func (r *registers) result() int64               { return int64(r.Regs[0]) }
func (r *registers) stack() uint64               { return r.Sp }
