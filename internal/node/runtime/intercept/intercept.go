// Package intercept lets a pod's shim answer some of a container's system
// calls. A process has room for only one seccomp listener, so each feature
// names the calls that it wants, and one Listener hands them out.
package intercept

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"slices"
	"sync"

	"github.com/containerd/log"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"kelp/internal/node/runtime/tracer"
	"kelp/internal/sys/unixsock"
)

// Feature takes over some calls.
type Feature struct {
	Calls []Syscall
	// Answer must not wait, except in Later.
	Answer func(Call) Answer
}

// Syscall is a call that a feature wants to see.
type Syscall struct {
	Name   string
	Number int
	// Always asks for it even where the pod's profile forbids it. The feature
	// must then enforce the profile.
	Always bool
	// Only, if set, asks for the calls that meet one of its conditions. Others
	// must then describe the rest, since a profile cannot say "else".
	Only, Others []specs.LinuxSeccompArg
}

// Listener answers the calls of one container. The nil Listener does nothing.
type Listener struct {
	socket   *net.UnixListener
	features map[int][]Feature
}

// Listen changes the profile in linux to ask for the features' calls at a socket
// at path, and answers them until Close. A call goes to the features in their
// order. The tracer keeps signals from interrupting those calls. Without one, a call
// can fail with EINTR, and every Call is ByRuntime.
func Listen(ctx context.Context, path string, linux *specs.Linux, t *tracer.Tracer, features ...Feature) (*Listener, error) {
	var asked []Syscall
	if t != nil {
		asked = Execs()
	}
	if t != nil && tracer.Allowed() {
		features = append(slices.Clip(features), signalGuard(ctx, t, features))
	}
	l := &Listener{features: map[int][]Feature{}}
	for _, f := range features {
		for _, call := range f.Calls {
			l.features[call.Number], asked = append(l.features[call.Number], f), append(asked, call)
		}
	}
	profile, err := asking(linux.Seccomp, asked, path)
	if err != nil {
		return nil, err
	}
	_ = os.Remove(path) // A shim that was killed leaves it.
	if l.socket, err = net.ListenUnix("unix", &net.UnixAddr{Name: path}); err != nil {
		return nil, err
	}
	linux.Seccomp = profile
	go l.accept(ctx)
	return l, nil
}

// Close lets go of a container that has ended.
func (l *Listener) Close() {
	if l != nil {
		l.socket.Close()
	}
}

// execs tell where runc ends and the container begins.
var execs = []Syscall{{Name: "execve", Number: unix.SYS_EXECVE}, {Name: "execveat", Number: unix.SYS_EXECVEAT}}

// Execs returns the calls that start a program.
func Execs() []Syscall { return slices.Clone(execs) }

// accept takes a filter from runc for each process that it starts.
func (l *Listener) accept(ctx context.Context) {
	for {
		conn, err := l.socket.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		var f filter
		if err == nil {
			f, err = receiveFilter(conn)
			conn.Close()
		}
		if err != nil {
			log.G(ctx).WithError(err).Error("take a seccomp listener from runc")
			continue
		}
		go l.serve(ctx, f, true)
	}
}

// serve answers one process, and all that descend from it. byRuntime is set if that is runc at first.
func (l *Listener) serve(ctx context.Context, f filter, byRuntime bool) {
	defer f.Close()
	var waiting sync.WaitGroup
	defer waiting.Wait()
	f.preferSameCPU()
	for {
		call, err := f.next()
		if err != nil {
			if !errors.Is(err, io.EOF) {
				log.G(ctx).WithError(err).Error("read a container's system calls")
			}
			return
		}
		byRuntime = byRuntime && call.Number != unix.SYS_EXECVE && call.Number != unix.SYS_EXECVEAT
		call.ByRuntime = byRuntime
		dispatch(call, Answer{}, l.features[call.Number], &waiting)
	}
}

// dispatch goes on from the answer a, and asks the features until one takes the call.
func dispatch(call Call, a Answer, features []Feature, waiting *sync.WaitGroup) {
	switch {
	case a.later != nil:
		waiting.Go(func() { dispatch(call, a.later(), features, waiting) })
	case a.taken || len(features) == 0:
		call.reply(a)
	default:
		dispatch(call, features[0].Answer(call), features[1:], waiting)
	}
}

func receiveFilter(conn *net.UnixConn) (filter, error) {
	fd, err := unixsock.ReceiveFD(conn)
	if err != nil {
		return filter{}, err
	}
	// The rest is the container's state. runc fails if the socket closes before it has written everything.
	_, _ = io.Copy(io.Discard, conn)
	return filter{os.NewFile(uintptr(fd), "seccomp")}, nil
}
