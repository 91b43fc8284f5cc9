package wire

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"os"

	"golang.org/x/sys/unix"

	"kelp/internal/sys/unixsock"
)

// Input returns a message as the standard input of a command.
func (f Format[T]) Input(message T) io.Reader {
	var line bytes.Buffer
	if err := f.Write(&line, message); err != nil {
		return failure{err}
	}
	return &line
}

type failure struct{ err error }

func (f failure) Read([]byte) (int, error) { return 0, f.err }

// Socketpair makes a way for a parent to connect to its child, which has no name
// that another process could reach. It outlives a child that is restarted, and
// since each call has its own connection, the next child finds none half read.
func Socketpair() (parent, child *os.File, err error) { return socketpair(unix.SOCK_DGRAM) }

func socketpair(kind int) (a, b *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, kind|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	return os.NewFile(uintptr(fds[0]), "socket"), os.NewFile(uintptr(fds[1]), "socket"), nil
}

// Dial connects over the parent's end of a Socketpair. It does not wait for the child.
func Dial(parent *os.File) (net.Conn, error) {
	near, far, err := socketpair(unix.SOCK_STREAM)
	if err != nil {
		return nil, err
	}
	defer near.Close()
	defer far.Close()
	if err := unix.Sendmsg(int(parent.Fd()), []byte{0}, unix.UnixRights(int(far.Fd())), nil, unix.MSG_DONTWAIT); err != nil {
		return nil, os.NewSyscallError("sendmsg", err)
	}
	return net.FileConn(near)
}

// Serve answers the connections that reach the child's end of a Socketpair, in
// the order of their Dials and one at a time, until ctx ends.
func Serve(ctx context.Context, child *os.File, answer func(io.ReadWriter)) error {
	listener, err := net.FileConn(child)
	if err != nil {
		return err
	}
	defer listener.Close()
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	for {
		fd, err := unixsock.ReceiveFD(listener.(*net.UnixConn))
		if ctx.Err() != nil {
			return nil
		} else if errors.Is(err, unixsock.ErrNoFD) {
			continue // Out of descriptors.
		} else if err != nil {
			return err
		}
		conn := os.NewFile(uintptr(fd), "connection")
		answer(conn)
		conn.Close()
	}
}
