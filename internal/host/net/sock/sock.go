// Package sock makes the agent's non-blocking sockets, as plain descriptors in
// the calling thread's network namespace.
package sock

import (
	"errors"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Option is a socket option.
type Option func(fd int, v6 bool) error

// Int is an option with an integer value.
func Int(level, name, value int) Option {
	return func(fd int, _ bool) error { return unix.SetsockoptInt(fd, level, name, value) }
}

// IP turns on an option that each IP version names in its own way.
func IP(name4, name6 int) Option {
	return func(fd int, v6 bool) error {
		if v6 {
			return unix.SetsockoptInt(fd, unix.SOL_IPV6, name6, 1)
		}
		return unix.SetsockoptInt(fd, unix.SOL_IP, name4, 1)
	}
}

// Options in common use.
var (
	// Transparent lets a socket use an address that is not its namespace's.
	Transparent = IP(unix.IP_TRANSPARENT, unix.IPV6_TRANSPARENT)
	// Destinations tells where each datagram was sent.
	Destinations = IP(unix.IP_RECVORIGDSTADDR, unix.IPV6_RECVORIGDSTADDR)
	// Errors queues the ICMP errors that a datagram socket's traffic causes.
	Errors    = IP(unix.IP_RECVERR, unix.IPV6_RECVERR)
	ReuseAddr = Int(unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
)

// OneVersion keeps an IPv6 socket from serving IPv4 too.
func OneVersion(fd int, v6 bool) error {
	if !v6 {
		return nil
	}
	return unix.SetsockoptInt(fd, unix.SOL_IPV6, unix.IPV6_V6ONLY, 1)
}

// Spec describes a socket.
type Spec struct {
	// Type is SOCK_STREAM, SOCK_DGRAM or SOCK_RAW.
	Type, Protocol int
	Options        []Option
}

// New makes a socket.
func (s Spec) New(v6 bool) (int, error) {
	domain := unix.AF_INET
	if v6 {
		domain = unix.AF_INET6
	}
	fd, err := unix.Socket(domain, s.Type|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, s.Protocol)
	if err != nil {
		return -1, err
	}
	for _, set := range s.Options {
		if err := set(fd, v6); err != nil {
			return keep(fd, err)
		}
	}
	return fd, nil
}

// Listen makes a socket that is bound to local and, for TCP, listens.
func (s Spec) Listen(local netip.AddrPort) (int, error) {
	fd, err := s.New(local.Addr().Is6())
	if err != nil {
		return -1, err
	}
	if err = call(unix.SYS_BIND, fd, local); err == nil && s.Type == unix.SOCK_STREAM {
		err = unix.Listen(fd, 1<<16-1) // The kernel lowers this to its own limit.
	}
	return keep(fd, err)
}

// Dial starts a connection to remote, from local if that is valid.
func (s Spec) Dial(local, remote netip.AddrPort) (int, error) {
	fd, err := s.New(remote.Addr().Is6())
	if err != nil {
		return -1, err
	}
	if local.IsValid() {
		err = call(unix.SYS_BIND, fd, local)
	}
	if err == nil {
		if err = call(unix.SYS_CONNECT, fd, remote); errors.Is(err, unix.EINPROGRESS) {
			err = nil
		}
	}
	return keep(fd, err)
}

func keep(fd int, err error) (int, error) {
	if err != nil {
		unix.Close(fd)
		return -1, err
	}
	return fd, nil
}

func call(trap uintptr, fd int, address netip.AddrPort) error {
	var a Addr
	size := a.Set(address)
	_, _, errno := unix.RawSyscall(trap, uintptr(fd), uintptr(unsafe.Pointer(&a)), uintptr(size))
	return asError(errno)
}

// Accept takes a connection from a listener.
func Accept(listener int) (fd int, peer netip.AddrPort, err error) {
	var a Addr
	size := uint32(len(a))
	r, _, errno := unix.RawSyscall6(unix.SYS_ACCEPT4, uintptr(listener), uintptr(unsafe.Pointer(&a)),
		uintptr(unsafe.Pointer(&size)), unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0, 0)
	return int(r), a.Get(), asError(errno)
}

// Local is the socket's own address, or the zero value if it has none.
func Local(fd int) netip.AddrPort {
	var a Addr
	size := uint32(len(a))
	_, _, _ = unix.RawSyscall(unix.SYS_GETSOCKNAME, uintptr(fd), uintptr(unsafe.Pointer(&a)), uintptr(unsafe.Pointer(&size)))
	return a.Get()
}

// SendTo sends one packet.
func SendTo(fd int, packet []byte, to netip.Addr) error {
	var a Addr
	size := a.Set(netip.AddrPortFrom(to, 0))
	_, _, errno := unix.RawSyscall6(unix.SYS_SENDTO, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(packet))),
		uintptr(len(packet)), 0, uintptr(unsafe.Pointer(&a)), uintptr(size))
	return asError(errno)
}

// Error takes the socket's pending error.
func Error(fd int) error {
	code, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ERROR)
	if err != nil {
		return err
	}
	return asError(unix.Errno(code))
}

// NextError takes one error from the queue that Errors turns on, with the start
// of the datagram that caused it. When the queue is empty it takes the pending
// error, if there is one.
func NextError(fd int, datagram []byte) (n int, cause error) {
	var control [256]byte
	n, size, _, _, err := unix.Recvmsg(fd, datagram, control[:], unix.MSG_ERRQUEUE)
	if err != nil {
		return 0, Error(fd)
	}
	messages, _ := unix.ParseSocketControlMessage(control[:size])
	for _, m := range messages {
		if h := m.Header; (h.Level == unix.SOL_IP && h.Type == unix.IP_RECVERR) || (h.Level == unix.SOL_IPV6 && h.Type == unix.IPV6_RECVERR) {
			return n, unix.Errno((*unix.SockExtendedErr)(unsafe.Pointer(&m.Data[0])).Errno)
		}
	}
	return n, unix.EPROTO
}

func asError(errno unix.Errno) error {
	if errno == 0 {
		return nil
	}
	return errno
}
