package intercept

import (
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

const auditArch = unix.AUDIT_ARCH_X86_64

// architectures are all that this machine runs. A filter kills any other.
var architectures = []specs.Arch{specs.ArchX86_64, specs.ArchX86, specs.ArchX32}

// nativeNumber returns the number of a call. Of a 32-bit program's calls it
// knows only setns, and returns -1 for the others.
func nativeNumber(c notice) int {
	const x32, setns386 = 0x40000000, 346
	switch {
	case c.arch == unix.AUDIT_ARCH_X86_64:
		return int(c.number &^ x32)
	case c.number == setns386:
		return unix.SYS_SETNS
	}
	return -1
}
