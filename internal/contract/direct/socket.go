package direct

import (
	"errors"
	"net/netip"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// FlowOf returns a socket's addresses. One that it lacks is not valid.
func FlowOf(fd int) Flow {
	local, _ := unix.Getsockname(fd)
	peer, _ := unix.Getpeername(fd)
	return Flow{AddrPort(local), AddrPort(peer)}
}

// AddrPort converts an IP socket's address. An IPv4 address of an IPv6 socket stays mapped.
func AddrPort(address unix.Sockaddr) netip.AddrPort {
	switch a := address.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(a.Addr), uint16(a.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(a.Addr), uint16(a.Port))
	}
	return netip.AddrPort{}
}

// Option returns the bytes of a socket's option, or none if the kernel lacks it.
func Option(fd, level, name, room int) []byte {
	value, size := make([]byte, room), uint32(room)
	if _, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(level), uintptr(name), uintptr(unsafe.Pointer(&value[0])), uintptr(unsafe.Pointer(&size)), 0); errno != 0 {
		return nil
	}
	return value[:size]
}

// Disconnect resets a connection, for every process that has its socket.
func Disconnect(fd int) error {
	address := unix.RawSockaddr{Family: unix.AF_UNSPEC}
	if _, _, errno := unix.Syscall(unix.SYS_CONNECT, uintptr(fd), uintptr(unsafe.Pointer(&address)), unsafe.Sizeof(address)); errno != 0 {
		return errno
	}
	return nil
}

// Await reports whether a socket has one of the events within a time.
func Await(fd int, events int16, limit time.Duration) bool {
	for deadline := time.Now().Add(limit); ; {
		n, err := unix.Ppoll([]unix.PollFd{{Fd: int32(fd), Events: events}}, new(unix.NsecToTimespec(max(time.Until(deadline), 0).Nanoseconds())), nil)
		if !errors.Is(err, unix.EINTR) {
			return n > 0
		}
	}
}

// CloseGently keeps the close of an ordinary connection that has been replaced from resetting
// it. That would take it from a server that has yet to accept it.
func CloseGently(fd int) {
	_ = unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{}) // It cannot fail for a socket.
}
