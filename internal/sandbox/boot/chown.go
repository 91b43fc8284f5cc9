package boot

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ignoreChown makes every chown in the node succeed and change nothing. Where
// only one ID exists, it would fail for containerd as it unpacks an image, for
// the kubelet as it writes a token, and for most package managers.
func ignoreChown() error {
	const numberAt, archAt = 0, 4 // In struct seccomp_data.
	load := func(offset uint32) unix.SockFilter {
		return unix.SockFilter{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: offset}
	}
	branch := func(value uint32, ifEqual, otherwise int) unix.SockFilter {
		return unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: value, Jt: uint8(ifEqual), Jf: uint8(otherwise)}
	}
	filter := []unix.SockFilter{load(archAt), branch(auditArch, 0, len(chownCalls)+1), load(numberAt)}
	for i, number := range chownCalls {
		filter = append(filter, branch(number, len(chownCalls)-i, 0))
	}
	filter = append(filter,
		unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
		// The error number 0 is success.
		unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO},
	)
	// Without SPEC_ALLOW, kernels before 5.16 slow down whatever has a filter.
	const flags = unix.SECCOMP_FILTER_FLAG_TSYNC | unix.SECCOMP_FILTER_FLAG_TSYNC_ESRCH | unix.SECCOMP_FILTER_FLAG_SPEC_ALLOW
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(&program))); errno != 0 {
		return fmt.Errorf("a node with a single ID needs seccomp filters and Linux 5.9: %w; ask the admin for subordinate IDs", errno)
	}
	return nil
}
