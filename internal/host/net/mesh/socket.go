package mesh

import (
	"os"
	"runtime"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"kelp/internal/host/net/sock"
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
func (s socket) call(trap uintptr, h *unix.Msghdr, parts ...unix.Iovec) (int, unix.Errno) {
	h.Iov = &parts[0]
	h.SetIovlen(len(parts))
	n, _, errno := unix.RawSyscall(trap, s.fd, uintptr(unsafe.Pointer(h)), 0)
	return int(n), errno
}

// send drops what finds no room, as a router would.
func (s socket) send(h *unix.Msghdr, parts ...unix.Iovec) unix.Errno {
	if _, errno := s.call(unix.SYS_SENDMSG, h, parts...); errno != unix.EAGAIN && errno != unix.ENOBUFS {
		return errno
	}
	return 0
}

// gather lets the last batch go on its way, and then calls take until it has up
// to limit packets. take says whether it got packet number i, and whether the
// socket is dry.
func (s socket) gather(limit int, take func(i int) (got, dry bool)) (count int, err error) {
	runtime.Gosched()
	err = s.raw.Read(func(uintptr) bool {
		for count < limit {
			got, dry := take(count)
			if got {
				count++
			} else if dry {
				limit = 1 // What ends a wait should not wait for company.
				break
			}
		}
		return count > 0
	})
	return count, err
}

func iovec(b []byte) unix.Iovec {
	v := unix.Iovec{Base: unsafe.SliceData(b)}
	v.SetLen(len(b))
	return v
}
