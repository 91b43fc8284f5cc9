package mesh

import (
	"os"
	"slices"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"kelp/internal/net/sock"
)

// socketBuffer is asked for each way of each socket. The kernel may give less.
const socketBuffer = 4 << 20

var buffers = []sock.Option{sock.Int(unix.SOL_SOCKET, unix.SO_RCVBUF, socketBuffer), sock.Int(unix.SOL_SOCKET, unix.SO_SNDBUF, socketBuffer)}

// socket is an inherited descriptor, open for as long as the process lives.
type socket struct {
	fd   uintptr
	file *os.File
	raw  syscall.RawConn
}

func newSocket(fd int) (s socket, err error) {
	if err := unix.SetNonblock(fd, true); err != nil {
		return s, err
	}
	s = socket{fd: uintptr(fd), file: os.NewFile(uintptr(fd), "mesh")}
	s.raw, err = s.file.SyscallConn()
	return s, err
}

// call is sendmsg or recvmsg. It never blocks, so the scheduler need not know.
func (s socket) call(trap uintptr, h *unix.Msghdr, parts []unix.Iovec) (int, unix.Errno) {
	h.Iov = &parts[0]
	h.SetIovlen(len(parts))
	n, _, errno := unix.RawSyscall(trap, s.fd, uintptr(unsafe.Pointer(h)), 0)
	return int(n), errno
}

// send waits for room.
func (s socket) send(h *unix.Msghdr, parts []unix.Iovec) unix.Errno {
	_, errno := s.call(unix.SYS_SENDMSG, h, parts)
	if errno != unix.EAGAIN {
		return errno
	}
	return s.sendLater(*h, slices.Clone(parts))
}

func (s socket) sendLater(h unix.Msghdr, parts []unix.Iovec) (errno unix.Errno) {
	// If the wait fails, the last attempt's error stands.
	_ = s.raw.Write(func(uintptr) bool {
		_, errno = s.call(unix.SYS_SENDMSG, &h, parts)
		return errno != unix.EAGAIN
	})
	return errno
}

func iovec(b []byte) unix.Iovec {
	v := unix.Iovec{Base: unsafe.SliceData(b)}
	v.SetLen(len(b))
	return v
}
