package intercept

import (
	"context"
	"encoding/binary"
	"slices"
	"sync"

	"github.com/containerd/log"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"kelp/internal/node/runtime/tracer"
)

// unguarded are the signals whose handler is no reason to trace a process.
// Nearly every program handles a request to stop, which comes once. The others
// come from the thread's own work, and so never while it waits for the shim.
var unguarded = []unix.Signal{
	unix.SIGINT, unix.SIGTERM, unix.SIGQUIT,
	unix.SIGSEGV, unix.SIGBUS, unix.SIGILL, unix.SIGFPE, unix.SIGTRAP, unix.SIGSYS, unix.SIGABRT, unix.SIGPIPE, unix.SIGXFSZ,
}

// signalGuard keeps signals from failing the features' calls. A call that waits
// for a listener ends with EINTR if a handler without SA_RESTART runs, even one
// like getuid, which no program checks. No flag of seccomp prevents that before
// the listener has read the call. So a process is traced from the moment that it
// sets such a handler, and is let go when a debugger may want it.
func signalGuard(ctx context.Context, t *tracer.Tracer, features []Feature) Feature {
	sigaction := Syscall{
		Name: "rt_sigaction", Number: unix.SYS_RT_SIGACTION,
		Only:   []specs.LinuxSeccompArg{{Index: 1, Op: specs.OpNotEqual}},
		Others: []specs.LinuxSeccompArg{{Index: 1, Op: specs.OpEqualTo}},
	}
	var guarded []int
	for _, f := range append(slices.Clip(features), Feature{Calls: append(Execs(), sigaction)}) {
		for _, call := range f.Calls {
			guarded = append(guarded, call.Number)
		}
	}
	var complain sync.Once
	return Feature{Calls: []Syscall{sigaction, attaching()}, Answer: func(call Call) Answer {
		switch {
		case call.Number == unix.SYS_PTRACE:
			return Later(func() Answer {
				t.Yield()
				return Answer{}
			})
		case call.ByRuntime || !setsInterruptingHandler(call) || tracer.Traced(call.Thread):
			return Answer{}
		}
		return Later(func() Answer {
			if err := t.Guard(call.Thread, guarded); err != nil {
				complain.Do(func() {
					log.G(ctx).WithError(err).Warn("signals may interrupt the calls that kelp answers for a container")
				})
			}
			return Answer{}
		})
	}}
}

func setsInterruptingHandler(call Call) bool {
	const ignore, saRestart = 1, 0x10000000
	var action [16]byte // The handler and the flags of the kernel's struct sigaction.
	if slices.Contains(unguarded, unix.Signal(int32(call.Args[0]))) || call.Read(call.Args[1], action[:]) != nil {
		return false
	}
	return binary.NativeEndian.Uint64(action[:]) > ignore && binary.NativeEndian.Uint64(action[8:])&saRestart == 0
}

// attaching is ptrace with a request that begins to trace. A debugger makes the
// others by the thousand.
func attaching() Syscall {
	const lastPlain, firstExtended = 33, unix.PTRACE_SETOPTIONS
	call := Syscall{Name: "ptrace", Number: unix.SYS_PTRACE, Others: []specs.LinuxSeccompArg{{Op: specs.OpGreaterThan, Value: unix.PTRACE_SEIZE}}}
	for request := range uint64(unix.PTRACE_SEIZE + 1) {
		condition := specs.LinuxSeccompArg{Op: specs.OpEqualTo, Value: request}
		if request == unix.PTRACE_TRACEME || request == unix.PTRACE_ATTACH || request == unix.PTRACE_SEIZE {
			call.Only = append(call.Only, condition)
		} else if request <= lastPlain || request >= firstExtended {
			call.Others = append(call.Others, condition)
		}
	}
	return call
}
