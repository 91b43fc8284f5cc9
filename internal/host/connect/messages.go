package connect

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"os"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/connect"
	"kelp/internal/sys/wire"
)

// Entry is the first argument of a process that must call Main.
const Entry = "internal-connect"

// The descriptors that the helper starts with, after the standard three.
const (
	// fdParent carries the messages below.
	fdParent = iota + 3
	// fdProgram is a pidfd of the process that becomes the program.
	fdProgram
	fdSelf
)

// greeting is the helper's first message. A routing socket of the new network namespace comes with it.
type greeting struct {
	Failure string `json:"failure,omitempty"`
	// PID is in the program's user and mount namespaces, and its Thread in the network namespace too.
	PID    int `json:"pid"`
	Thread int `json:"thread"`
}

// setup is what the helper needs once the node has taken the link.
type setup struct {
	Request   connect.Request `json:"request"`
	Reply     connect.Reply   `json:"reply"`
	Localhost bool            `json:"localhost"`
	Publish   []uint16        `json:"publish"`
}

var (
	greetingFormat = wire.Format[greeting]{MaxBytes: 4 << 10}
	// The reply is what went wrong, if anything.
	setupCall = wire.Call[setup, string]{Request: wire.Format[setup]{MaxBytes: 1 << 20}, Reply: wire.Format[string]{MaxBytes: 64 << 10}}
)

func sendGreeting(parent *net.UnixConn, g greeting, fds ...int) error {
	message, err := greetingFormat.Marshal(g)
	if err == nil {
		_, _, err = parent.WriteMsgUnix(message, unix.UnixRights(fds...), nil)
	}
	return err
}

func receiveGreeting(helper *net.UnixConn) (g greeting, socket *os.File, _ error) {
	message, control := make([]byte, greetingFormat.MaxBytes), make([]byte, unix.CmsgSpace(4))
	size, controlSize, _, _, err := helper.ReadMsgUnix(message, control)
	if err == nil {
		g, err = greetingFormat.Read(bytes.NewReader(message[:size]))
	}
	if err != nil {
		return g, nil, fmt.Errorf("hear from kelp's helper: %w", err)
	} else if g.Failure != "" {
		return g, nil, errors.New(g.Failure)
	}
	if messages, _ := unix.ParseSocketControlMessage(control[:controlSize]); len(messages) == 1 {
		if fds, _ := unix.ParseUnixRights(&messages[0]); len(fds) == 1 {
			return g, os.NewFile(uintptr(fds[0]), "netlink"), nil
		}
	}
	return g, nil, errors.New("kelp's helper sent no socket; too many files may be open")
}
