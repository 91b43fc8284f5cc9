package connect

import (
	"errors"
	"fmt"
	"net"
	"os"

	"kelp/internal/contract/connect"
	"kelp/internal/sys/unixsock"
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

// greeting is the helper's first message. A routing socket of the new network namespace comes with it,
// or with a Failure any descriptor.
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

// sendGreeting sends the socket first: a reader of the message could take the byte that carries it.
func sendGreeting(parent *net.UnixConn, g greeting, socket int) error {
	if err := unixsock.SendFD(parent, socket); err != nil {
		return err
	}
	return greetingFormat.Write(parent, g)
}

func receiveGreeting(helper *net.UnixConn) (g greeting, socket *os.File, _ error) {
	fd, err := unixsock.ReceiveFD(helper)
	if err == nil {
		socket = os.NewFile(uintptr(fd), "netlink")
		g, err = greetingFormat.Read(helper)
	}
	if err != nil {
		err = fmt.Errorf("hear from kelp's helper: %w", err)
	} else if g.Failure != "" {
		err = errors.New(g.Failure)
	}
	return g, socket, err
}
