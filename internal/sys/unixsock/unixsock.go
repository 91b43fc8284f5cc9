// Package unixsock reaches path sockets through an open folder. That lifts the
// 108-byte limit on a socket's path, and never follows a link in its place.
package unixsock

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// Listen replaces whatever is called name in dir with a listening socket.
func Listen(dir *os.File, name string) (*net.UnixListener, error) {
	_ = unix.Unlinkat(int(dir.Fd()), name, 0)
	l, err := net.ListenUnix("unix", &net.UnixAddr{Name: fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), name)})
	if err != nil {
		return nil, fmt.Errorf("listen on %s in %s: %w", name, dir.Name(), err)
	}
	// By then the descriptor in the address may mean another folder.
	l.SetUnlinkOnClose(false)
	return l, nil
}

// Serve answers each connection in a goroutine of its own, and then closes it.
// It returns when the listener is closed.
func Serve(l *net.UnixListener, answer func(*net.UnixConn)) {
	for {
		conn, err := l.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			time.Sleep(100 * time.Millisecond) // Out of descriptors.
			continue
		}
		go func() {
			defer conn.Close()
			answer(conn)
		}()
	}
}

// Dial connects to the socket called name in dir.
func Dial(ctx context.Context, dir *os.File, name string) (*net.UnixConn, error) {
	fd, err := unix.Openat(int(dir.Fd()), name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: name, Err: err}
	}
	defer unix.Close(fd)
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil || st.Mode&unix.S_IFMT != unix.S_IFSOCK {
		return nil, fmt.Errorf("%s in %s is not a socket", name, dir.Name())
	}
	var d net.Dialer
	return d.DialUnix(ctx, "unix", nil, &net.UnixAddr{Net: "unix", Name: fmt.Sprintf("/proc/self/fd/%d", fd)})
}

// Peer returns the process at the other end of conn.
func Peer(conn *net.UnixConn) (*unix.Ucred, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	var cred *unix.Ucred
	var credErr error
	if err := raw.Control(func(fd uintptr) {
		cred, credErr = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
	}); err != nil {
		return nil, err
	}
	return cred, credErr
}

// OnHangup calls hungUp once the peer has closed conn, even while data from it
// is still unread. Call stop before closing conn.
func OnHangup(conn *net.UnixConn, hungUp func()) (stop func()) {
	if raw, err := conn.SyscallConn(); err == nil {
		go func() {
			_ = raw.Control(func(fd uintptr) {
				// With no event asked for, only a hang-up ends the poll.
				for err := error(unix.EINTR); errors.Is(err, unix.EINTR); {
					_, err = unix.Poll([]unix.PollFd{{Fd: int32(fd)}}, -1)
				}
			})
			hungUp()
		}()
	}
	return func() { _, _ = conn.CloseRead(), conn.CloseWrite() }
}
