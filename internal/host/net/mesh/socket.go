package mesh

import (
	"unsafe"

	"golang.org/x/sys/unix"

	"kelp/internal/host/net/sock"
)

// socketBuffer is asked for each way of each socket. The kernel may give less.
const socketBuffer = 4 << 20

var buffers = []sock.Option{sock.Int(unix.SOL_SOCKET, unix.SO_RCVBUF, socketBuffer), sock.Int(unix.SOL_SOCKET, unix.SO_SNDBUF, socketBuffer)}

// socket is an inherited descriptor, open for as long as the process lives.
type socket int

// call is sendmsg or recvmsg. It never blocks, so the scheduler need not know.
// The header that it returns has the flags and the size of the ancillary data.
func (s socket) call(trap uintptr, h unix.Msghdr, parts ...unix.Iovec) (int, unix.Msghdr, unix.Errno) {
	h.Iov = &parts[0]
	h.SetIovlen(len(parts))
	n, _, errno := unix.RawSyscall(trap, uintptr(s), uintptr(unsafe.Pointer(&h)), unix.MSG_DONTWAIT)
	return int(n), unix.Msghdr{Controllen: h.Controllen, Flags: h.Flags}, errno
}

// send drops what finds no room, as a router would.
func (s socket) send(h unix.Msghdr, parts ...unix.Iovec) unix.Errno {
	if _, _, errno := s.call(unix.SYS_SENDMSG, h, parts...); errno != unix.EAGAIN && errno != unix.ENOBUFS {
		return errno
	}
	return 0
}

func iovec(b []byte) unix.Iovec {
	v := unix.Iovec{Base: unsafe.SliceData(b)}
	v.SetLen(len(b))
	return v
}
