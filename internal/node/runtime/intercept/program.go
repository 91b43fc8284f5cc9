package intercept

import (
	"context"
	"os"
	"os/exec"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"kelp/internal/sys/netns"
)

// Run runs one of kelp's own programs, and has a feature answer its calls and its
// children's. It calls started once the program has. Go's signal handlers restart a
// call, so no tracer is needed.
func Run(ctx context.Context, cmd *exec.Cmd, feature Feature, started func()) error {
	l := &Listener{features: map[int][]Feature{}}
	for _, call := range feature.Calls {
		l.features[call.Number] = []Feature{feature}
	}
	ended := make(chan error)
	// The program inherits the filter of a thread that does nothing else, and ends with it.
	netns.Go(func() {
		f, err := install(feature.Calls)
		if err == nil {
			go l.serve(ctx, f, false)
			cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
			err = cmd.Start()
		}
		if err == nil {
			started()
			err = cmd.Wait()
		}
		ended <- err
	})
	return <-ended
}

// Available returns an error if no container can have a listener. The kernel allows a
// process only one, and a sandbox around kelp, such as WSL's, may have taken that.
func Available() error {
	tried := make(chan error)
	netns.Go(func() {
		f, err := install(nil)
		if err == nil {
			f.Close()
		}
		tried <- err
	})
	return <-tried
}

// install has this thread's calls wait for the filter that it returns.
func install(calls []Syscall) (filter, error) {
	const numberOffset, archOffset = 0, 4
	program := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: archOffset},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: auditArch, Jf: uint8(len(calls) + 1)},
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: numberOffset},
	}
	for i, call := range calls {
		program = append(program, unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: uint32(call.Number), Jt: uint8(len(calls) - i)})
	}
	program = append(program,
		unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
		unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_USER_NOTIF})
	fd, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_NEW_LISTENER|unix.SECCOMP_FILTER_FLAG_SPEC_ALLOW,
		uintptr(unsafe.Pointer(&unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]})))
	if errno != 0 {
		return filter{}, os.NewSyscallError("seccomp", errno)
	}
	return filter{os.NewFile(fd, "seccomp")}, nil
}
