// Package connect runs a host program on the cluster's network.
//
// The program gets a user, a mount and a network namespace that are no part of the node's,
// and a veth pair that leads into the node. A helper process makes and furnishes them. This
// process then becomes the program, so that the terminal, the signals and the exit status
// are the program's own. The helper ends when the program does.
package connect

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"syscall"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/connect"
	"kelp/internal/sys/untrusted"
)

// Options say how a program is connected.
type Options struct {
	// Request needs no Link.
	Request connect.Request
	// Dial returns a connection for connect.Call, and a process in the node's network namespace.
	Dial func(context.Context) (_ io.ReadWriteCloser, nodePID int, _ error)
	// Busybox is the payload's. A Go program has threads, and so can join no user namespace.
	Busybox string
	// AsRoot is set for the host's root, who needs no user namespace.
	AsRoot bool
	// Localhost lets the program reach the servers on the host's loopback.
	Localhost bool
	// Publish are the program's ports that open on the host's loopback.
	Publish []uint16
	// Warnings, if set, takes the helper's messages for as long as the program runs.
	Warnings *os.File
}

// Network is a place on the cluster's network. It lasts until this process ends, whatever program it then runs.
type Network struct {
	// Ports are those at which the program must listen to serve its Service.
	Ports []connect.Port

	options Options
	helper  greeting
}

// Open makes the namespaces and connects them.
func Open(ctx context.Context, o Options) (*Network, error) {
	// The program is entered through this folder, and must never start in another.
	if _, err := os.ReadDir("."); err != nil {
		return nil, fmt.Errorf("you must be able to read the current folder: %w", err)
	}
	o.Request.Link = connect.NewLink()
	helper, err := startHelper(o)
	if err != nil {
		return nil, err
	}
	defer helper.Close()
	defer context.AfterFunc(ctx, func() { helper.Close() })()
	node, nodePID, err := o.Dial(ctx)
	if err != nil {
		return nil, err
	}
	defer node.Close()
	n := &Network{options: o}
	var socket *os.File
	n.helper, socket, err = receiveGreeting(helper)
	defer socket.Close()
	if err != nil {
		return nil, err
	} else if err := addLink(socket, o.Request.Link, nodePID); err != nil {
		return nil, err
	}
	reply, err := connect.Call.Do(ctx, node, o.Request)
	if err != nil {
		return nil, fmt.Errorf("ask the node for an address: %w", err)
	} else if reply.Failure != "" {
		return nil, errors.New(untrusted.Text(reply.Failure))
	} else if err := reply.Check(o.Request); err != nil {
		return nil, err
	}
	n.Ports = reply.Ports
	failure, err := setupCall.Do(ctx, helper, setup{Request: o.Request, Reply: reply, Localhost: o.Localhost, Publish: o.Publish})
	if err != nil {
		return nil, fmt.Errorf("prepare the program's network: %w", err)
	} else if failure != "" {
		return nil, errors.New(failure)
	}
	return n, nil
}

// Exec replaces this process with the program at path, and so returns only on failure.
func (n *Network) Exec(path string, args, env []string) error {
	// Busybox would take a bare name for one of its own commands.
	nsenter := []string{"nsenter", "--preserve-credentials", "-t", fmt.Sprint(n.helper.PID), "-m", "-w",
		fmt.Sprintf("-n/proc/%d/task/%d/ns/net", n.helper.PID, n.helper.Thread)}
	if !n.options.AsRoot {
		nsenter = append(nsenter, "-U")
	}
	err := syscall.Exec(n.options.Busybox, append(append(nsenter, "--", path), args...), env)
	return fmt.Errorf("run %s: %w", n.options.Busybox, err)
}

// startHelper starts the helper as an orphan, since the program must have no child that it did not start.
func startHelper(o Options) (*net.UnixConn, error) {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socketpair", err)
	}
	ours, theirs := os.NewFile(uintptr(ends[0]), "helper"), os.NewFile(uintptr(ends[1]), "kelp connect")
	defer ours.Close()
	defer theirs.Close()
	pidfd, err := unix.PidfdOpen(os.Getpid(), 0)
	if err != nil {
		return nil, fmt.Errorf("kelp connect needs Linux 5.3 or later: %w", os.NewSyscallError("pidfd_open", err))
	}
	program := os.NewFile(uintptr(pidfd), "program")
	defer program.Close()
	self, err := os.Open("/proc/self/exe")
	if err != nil {
		return nil, err
	}
	defer self.Close()

	cmd := &exec.Cmd{
		Path: o.Busybox, Args: []string{"sh", "-c", fmt.Sprintf("exec -a kelp /proc/self/fd/%d %s &", fdSelf, Entry)},
		Env: []string{}, ExtraFiles: []*os.File{theirs, program, self},
		SysProcAttr: &syscall.SysProcAttr{Setsid: true, Cloneflags: unix.CLONE_NEWNS},
	}
	if o.Warnings != nil {
		cmd.Stderr = o.Warnings
	}
	if attr := cmd.SysProcAttr; !o.AsRoot {
		attr.Cloneflags |= unix.CLONE_NEWUSER
		attr.UidMappings = []syscall.SysProcIDMap{{ContainerID: os.Geteuid(), HostID: os.Geteuid(), Size: 1}}
		attr.GidMappings = []syscall.SysProcIDMap{{ContainerID: os.Getegid(), HostID: os.Getegid(), Size: 1}}
		attr.AmbientCaps = []uintptr{unix.CAP_SYS_ADMIN, unix.CAP_NET_ADMIN, unix.CAP_NET_BIND_SERVICE}
	}
	if err := cmd.Run(); err != nil {
		return nil, fmt.Errorf("create the program's namespaces: %w; kelp doctor says what this host allows", err)
	}
	conn, err := net.FileConn(ours)
	if err != nil {
		return nil, err
	}
	return conn.(*net.UnixConn), nil
}
