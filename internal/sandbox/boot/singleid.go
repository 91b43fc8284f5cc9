package boot

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

// field is a 32-bit word of struct seccomp_data, with the value that it must have.
type field struct{ offset, value uint32 }

func number(call uint32) field         { return field{0, call} }
func lowHalf(arg, value uint32) field  { return field{16 + 8*arg, value} }
func highHalf(arg, value uint32) field { return field{20 + 8*arg, value} }

// ignoredCalls succeed and change nothing on a node with a single ID.
func ignoredCalls() (calls [][]field) {
	// chown would fail for containerd as it unpacks an image, for the kubelet as
	// it writes a token, and for most package managers.
	for _, call := range chownCalls {
		calls = append(calls, []field{number(call)})
	}
	// Package singleid keeps a process's identity in this limit, which su resets.
	return append(calls,
		[]field{number(unix.SYS_SETRLIMIT), lowHalf(0, unix.RLIMIT_LOCKS)},
		[]field{number(unix.SYS_PRLIMIT64), lowHalf(0, 0), lowHalf(1, unix.RLIMIT_LOCKS), lowHalf(3, 0), highHalf(3, 0)},
	)
}

// ignore makes the calls that match do nothing, in every process of the node.
func ignore(calls [][]field) error {
	var filter []unix.SockFilter
	for _, fields := range calls {
		fields = append([]field{{4, auditArch}}, fields...)
		for i, f := range fields {
			filter = append(filter,
				unix.SockFilter{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: f.offset},
				unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: f.value, Jf: uint8(2*(len(fields)-i) - 1)},
			)
		}
		// The error number 0 is success.
		filter = append(filter, unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO})
	}
	filter = append(filter, unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW})
	// Without SPEC_ALLOW, kernels before 5.16 slow down whatever has a filter.
	const flags = unix.SECCOMP_FILTER_FLAG_TSYNC | unix.SECCOMP_FILTER_FLAG_TSYNC_ESRCH | unix.SECCOMP_FILTER_FLAG_SPEC_ALLOW
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(&program))); errno != 0 {
		return fmt.Errorf("a node with a single ID needs seccomp filters and Linux 5.9: %w; ask the admin for subordinate IDs", errno)
	}
	return nil
}
