// Package shim is the process that stays with one pod. It is the parent of the pod's
// containers, keeps their exit statuses and their output while containerd is away, and
// answers the system calls that kelp takes over.
//
// It stands in for containerd's runc shim, which needs four times the memory, most of it
// for protocols and features that a node does not use. All that need not outlive containerd
// is done there, by package containerd/task, so this package must not link its protocols.
package shim

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"runtime/debug"
	"syscall"

	"github.com/containerd/containerd/v2/pkg/sys/reaper"
	runc "github.com/containerd/go-runc"
	"golang.org/x/sys/unix"

	"kelp/internal/contract/nodefs"
	"kelp/internal/node/runtime/limits"
	"kelp/internal/node/runtime/priority"
	"kelp/internal/node/runtime/step"
	"kelp/internal/node/runtime/tracer"
	"kelp/internal/sys/unixsock"
)

// gcPercent has Go collect garbage from a heap of 1 MB on, and not from 4 MB.
const gcPercent = 25

// Command returns the command that serves a pod on a listening socket. runtime is the path of
// runc or crun. The pod's ID is only for ps.
func Command(runtime, pod string, socket *os.File, singleID bool) *exec.Cmd {
	// A shim mostly waits, and each core that Go may use has its own stock of memory.
	// With a single ID, it answers its containers' system calls.
	cores := "GOMAXPROCS=1"
	if singleID {
		cores = "GOMAXPROCS=4"
	}
	cmd := exec.Command(nodefs.Bin+"/kelp-shim", runtime, pod)
	cmd.Dir, cmd.Env, cmd.ExtraFiles = "/", append(os.Environ(), cores), []*os.File{socket}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	return cmd
}

// Main runs the shim as its command line says, and returns the exit code.
func Main(ctx context.Context, args []string) int {
	if len(args) > 1 && args[1] == tracer.Entry {
		tracer.Serve(os.Stdin, os.Stdout)
		return 0
	}
	// Containers, execs and a build's steps all descend from this process.
	err := priority.Lower(os.Getpid())
	switch {
	case err != nil:
	case args[0] == nodefs.StepRunner:
		return step.Main(ctx, args[1:])
	case len(args) == 3:
		err = serve(ctx, args[1])
	default:
		err = errors.New("only containerd runs this program")
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "kelp-shim:", err)
		return 1
	}
	return 0
}

func serve(ctx context.Context, runtime string) error {
	debug.SetGCPercent(gcPercent)
	inherited := os.NewFile(3, "socket")
	l, err := net.FileListener(inherited)
	if err != nil {
		return err
	}
	inherited.Close() // The runtime would inherit it.
	cpus, err := limits.NodeCPUs()
	if err := errors.Join(err, adoptOrphans()); err != nil {
		return err
	}
	p := &pod{runtime: runtime, cpus: cpus, containers: map[string]*container{}}
	unixsock.Serve(l.(*net.UnixListener), func(conn *net.UnixConn) {
		var last bool
		// If this fails, containerd has gone, and the next one asks what there is.
		_ = call.Answer(conn, func(r request) (reply, error) {
			last = r.Op == opShutdown
			if r.Op == opCreate || r.Op == opExec {
				r.callerGone = hangUp(conn)
			}
			return p.answer(ctx, r), nil
		})
		if last {
			l.Close()
		}
	})
	return nil
}

// hangUp returns a channel that is closed once either side has closed conn. Unlike
// unixsock.OnHangup, it takes no thread, which the shim would keep for the rest of its life.
func hangUp(conn net.Conn) <-chan struct{} {
	closed := make(chan struct{})
	go func() {
		defer close(closed)
		for err := error(nil); err == nil; {
			_, err = conn.Read(make([]byte, 1))
		}
	}()
	return closed
}

// adoptOrphans makes this process the parent of those that the runtime leaves behind,
// and has the reaper report the exit of every child.
func adoptOrphans() error {
	tracer.ReapChildren()
	runc.Monitor = reaper.Default
	return os.NewSyscallError("prctl", unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))
}
