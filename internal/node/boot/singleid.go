package boot

import (
	"fmt"
	"os/exec"
	"runtime"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/nodefs"
	"kelp/internal/sys/supervise"
)

// field is a 32-bit word of struct seccomp_data, with the value that it must have.
type field struct{ offset, value uint32 }

func number(call uint32) field         { return field{0, call} }
func lowHalf(arg, value uint32) field  { return field{16 + 8*arg, value} }
func highHalf(arg, value uint32) field { return field{20 + 8*arg, value} }

// ownerCalls do nothing on a node with a single ID. chown would fail for containerd as it
// unpacks an image, for the kubelet as it writes a token, and for most package managers.
func ownerCalls() (calls [][]field) {
	for _, call := range chownCalls {
		calls = append(calls, []field{number(call)})
	}
	return calls
}

// limitCalls do nothing either. Package singleid keeps a process's identity in this
// limit, which su resets.
func limitCalls() [][]field {
	return [][]field{
		{number(unix.SYS_SETRLIMIT), lowHalf(0, unix.RLIMIT_LOCKS)},
		{number(unix.SYS_PRLIMIT64), lowHalf(0, 0), lowHalf(1, unix.RLIMIT_LOCKS), lowHalf(3, 0), highHalf(3, 0)},
	}
}

// withoutOwners returns a StartFunc for a node with a single ID. The filter is not
// init's own, since nothing can take one back, and a build must see chown.
func withoutOwners(start supervise.StartFunc) (supervise.StartFunc, error) {
	usual, err := ignoring(append(ownerCalls(), limitCalls()...), start)
	forBuilds := sync.OnceValues(func() (supervise.StartFunc, error) { return ignoring(limitCalls(), start) })
	return func(cmd *exec.Cmd) (<-chan syscall.WaitStatus, error) {
		if cmd.Path != nodefs.Builder && cmd.Path != nodefs.StepRunner {
			return usual(cmd)
		}
		start, err := forBuilds()
		if err != nil {
			return nil, err
		}
		return start(cmd)
	}, err
}

// ignoring returns a StartFunc whose programs, and all that they start, have calls
// succeed and change nothing.
func ignoring(calls [][]field, start supervise.StartFunc) (supervise.StartFunc, error) {
	jobs, filtered := make(chan func()), make(chan error)
	go func() {
		runtime.LockOSThread() // For good, so that nothing else runs under the filter.
		filtered <- ignore(calls)
		for job := range jobs {
			job()
		}
	}()
	return func(cmd *exec.Cmd) (exited <-chan syscall.WaitStatus, _ error) {
		started := make(chan error)
		jobs <- func() {
			var err error
			exited, err = start(cmd)
			started <- err
		}
		err := <-started
		return exited, err
	}, <-filtered
}

// ignore makes the calls that match do nothing in this thread, and in its children.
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
	// The other flag does nothing here, but makes an old kernel refuse.
	const flags = unix.SECCOMP_FILTER_FLAG_TSYNC_ESRCH | unix.SECCOMP_FILTER_FLAG_SPEC_ALLOW
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(&program))); errno != 0 {
		return fmt.Errorf("a node with a single ID needs seccomp filters and Linux 5.9: %w; ask the admin for subordinate IDs", errno)
	}
	return nil
}
