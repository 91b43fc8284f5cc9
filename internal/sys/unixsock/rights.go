package unixsock

import (
	"errors"
	"net"

	"golang.org/x/sys/unix"
)

// SendFD sends a copy of a descriptor, with a byte that carries it.
func SendFD(conn *net.UnixConn, fd int) error {
	_, _, err := conn.WriteMsgUnix([]byte{0}, unix.UnixRights(fd), nil)
	return err
}

// ErrNoFD reports a byte that came with no descriptor, or with one for which the process had no room.
var ErrNoFD = errors.New("the message holds no descriptor")

// ReceiveFD reads one byte, and returns the descriptor that came with it.
func ReceiveFD(conn *net.UnixConn) (int, error) {
	control := make([]byte, unix.CmsgSpace(4))
	_, size, _, _, err := conn.ReadMsgUnix(make([]byte, 1), control)
	if err != nil {
		return -1, err
	}
	if messages, _ := unix.ParseSocketControlMessage(control[:size]); len(messages) == 1 {
		if fds, _ := unix.ParseUnixRights(&messages[0]); len(fds) > 0 {
			for _, spare := range fds[1:] {
				unix.Close(spare)
			}
			return fds[0], nil
		}
	}
	return -1, ErrNoFD
}
