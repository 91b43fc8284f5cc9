// Package singleid lets ordinary images run on a node that has only one user
// and one group. Every process keeps that ID, and is shown the one it wants.
//
// A seccomp filter hands the calls that read and change IDs to the pod's shim,
// which answers them from a model of the kernel's rules. That is enough for a
// server that drops root. A program that starts as another user also expects to
// own its files, so at that execve the process is moved into a user namespace
// that shows the one ID as that user. runc cannot do so itself, since it needs
// a root in every user namespace.
//
// The third part, a chown that does nothing, holds for the whole node and is in
// package boot. None of this separates the users of a container from each other.
package singleid

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/containerd/log"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"kelp/internal/layout"
	"kelp/internal/runtime/spec"
)

// Applies reports whether a node with these IDs needs this package.
func Applies(node spec.IDs) bool { return len(node.UIDs) == 1 && node.UIDs[0].Size == 1 }

// Container keeps up the IDs of one container. The nil Container does nothing.
type Container struct {
	user specs.User
	home string
	// allowSetns is what the pod's own seccomp profile says of that call.
	allowSetns bool
	socket     *net.UnixListener
	table      *table
	namespaces *namespaces

	mu sync.Mutex
	// moving holds the moves under way, by thread.
	moving map[int]*move
}

// Fit rewrites s so that runc can carry it out with one ID, and answers the
// container's calls until Close. root is where its root is mounted.
func Fit(ctx context.Context, id, root string, s *specs.Spec) (*Container, error) {
	user := s.Process.User
	s.Process.User = specs.User{Umask: user.Umask}
	dropOwnerOptions(s.Mounts)
	if spec.IsSandbox(s) {
		// No one asks who pause is, and its user would have had no capabilities.
		s.Process.Capabilities = &specs.LinuxCapabilities{}
		return nil, nil
	}
	if user.UID != 0 {
		if err := checkMovable(s.Linux.Seccomp); err != nil {
			return nil, fmt.Errorf("this node has a single ID, and cannot run the container as user %d: %w", user.UID, err)
		}
	}
	c := &Container{
		user: user, home: home(root, s.Mounts, user.UID), allowSetns: allows(s.Linux.Seccomp, "setns"),
		table: newTable(initial(user)), moving: map[int]*move{},
	}
	c.FitProcess(s.Process)
	path := layout.Run + "/seccomp-" + id
	var err error
	if s.Linux.Seccomp, err = intercepting(s.Linux.Seccomp, user.UID == 0, path); err != nil {
		return nil, err
	}
	if c.namespaces, err = newNamespaces(); err != nil {
		return nil, err
	}
	_ = os.Remove(path) // A shim that was killed leaves it.
	if c.socket, err = net.ListenUnix("unix", &net.UnixAddr{Name: path}); err != nil {
		return nil, err
	}
	go c.accept(context.WithoutCancel(ctx))
	return c, nil
}

// FitProcess rewrites a process that is to run in the container. CRI gives each
// the container's own user.
func (c *Container) FitProcess(p *specs.Process) {
	if c == nil {
		return
	}
	p.User = specs.User{Umask: p.User.Umask}
	// runc would fill in root's.
	if !slices.ContainsFunc(p.Env, func(v string) bool { return strings.HasPrefix(v, "HOME=") && v != "HOME=" }) {
		p.Env = append(p.Env, "HOME="+c.home)
	}
}

// Close lets go of a container that has ended.
func (c *Container) Close() {
	if c != nil {
		c.socket.Close()
		c.namespaces.close()
	}
}

// dropOwnerOptions removes options such as the gid=5 of devpts.
func dropOwnerOptions(mounts []specs.Mount) {
	for i := range mounts {
		mounts[i].Options = slices.DeleteFunc(mounts[i].Options, func(option string) bool {
			return strings.HasPrefix(option, "uid=") || strings.HasPrefix(option, "gid=")
		})
	}
}

// accept takes a filter's listener from runc for each process that it starts.
func (c *Container) accept(ctx context.Context) {
	for {
		conn, err := c.socket.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		var l listener
		if err == nil {
			l, err = receiveListener(conn)
			conn.Close()
		}
		if err != nil {
			log.G(ctx).WithError(err).Error("take a seccomp listener from runc")
			continue
		}
		go c.serve(ctx, l)
	}
}

func receiveListener(conn *net.UnixConn) (listener, error) {
	// The rest of the message is the container's state, and is of no use here.
	oob := make([]byte, unix.CmsgSpace(4))
	_, size, _, _, err := conn.ReadMsgUnix(make([]byte, 1), oob)
	if err != nil {
		return listener{}, err
	}
	messages, err := unix.ParseSocketControlMessage(oob[:size])
	if err != nil || len(messages) != 1 {
		return listener{}, errors.New("the message holds no descriptor")
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	if err != nil {
		return listener{}, err
	}
	// runc fails if the socket closes before it has written everything.
	_, _ = io.Copy(io.Discard, conn)
	return listener{os.NewFile(uintptr(fds[0]), "seccomp")}, nil
}
