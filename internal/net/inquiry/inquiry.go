// Package inquiry is the channel over which the keeper asks a network process
// for its state. A question is a pipe for the answer, so no process finds its
// predecessor's half-read one.
package inquiry

import (
	"context"
	"encoding/json"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

const timeout = 5 * time.Second

// Pair makes a channel.
func Pair() (keeper, process *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, err
	}
	return os.NewFile(uintptr(fds[0]), "status"), os.NewFile(uintptr(fds[1]), "status"), nil
}

// Ask asks over the keeper's end.
func Ask[State any](ctx context.Context, keeper *os.File) (s State, err error) {
	r, w, err := os.Pipe()
	if err != nil {
		return s, err
	}
	defer r.Close()
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	context.AfterFunc(ctx, func() { r.Close() })

	err = unix.Sendmsg(int(keeper.Fd()), []byte{0}, unix.UnixRights(int(w.Fd())), nil, unix.MSG_DONTWAIT)
	if w.Close(); err == nil {
		err = json.NewDecoder(r).Decode(&s)
	}
	if ctx.Err() != nil {
		err = ctx.Err()
	}
	return s, err
}

// Serve answers at the process's end until ctx ends.
func Serve[State any](ctx context.Context, process *os.File, state func() State) error {
	conn, err := net.FileConn(process)
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	for control := make([]byte, unix.CmsgSpace(4)); ; {
		_, size, _, _, err := conn.(*net.UnixConn).ReadMsgUnix(make([]byte, 1), control)
		if ctx.Err() != nil {
			return nil
		} else if err != nil {
			return err
		}
		messages, _ := unix.ParseSocketControlMessage(control[:size])
		for _, m := range messages {
			fds, _ := unix.ParseUnixRights(&m)
			for _, fd := range fds {
				pipe := os.NewFile(uintptr(fd), "answer")
				// The keeper may have stopped waiting.
				_ = json.NewEncoder(pipe).Encode(state())
				pipe.Close()
			}
		}
	}
}
