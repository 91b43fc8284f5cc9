package intercept

import (
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

const auditArch = unix.AUDIT_ARCH_AARCH64

// architectures are all that this machine runs. A filter kills any other.
var architectures = []specs.Arch{specs.ArchAARCH64, specs.ArchARM}

// nativeNumber returns the number of a call. Of a 32-bit program's calls it
// knows only setns, and returns -1 for the others.
func nativeNumber(c notice) int {
	const setnsARM = 375
	switch {
	case c.arch == unix.AUDIT_ARCH_AARCH64:
		return int(c.number)
	case c.number == setnsARM:
		return unix.SYS_SETNS
	}
	return -1
}
