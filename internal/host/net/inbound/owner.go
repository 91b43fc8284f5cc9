package inbound

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"kelp/internal/host/net/sock"
)

// Owners asks the kernel whose socket a client on loopback is.
type Owners struct {
	mu       sync.Mutex
	socket   *os.File
	admitted []uint32
}

// The kernel's inet_diag_req_v2 and inet_diag_msg, by offset.
const (
	diagRequestSize = unix.SizeofNlMsghdr + 56
	diagReplySize   = unix.SizeofNlMsghdr + 72
	diagRequestID   = unix.SizeofNlMsghdr + 8
	diagReplyID     = unix.SizeofNlMsghdr + 4
	diagReplyUID    = unix.SizeofNlMsghdr + 64
	diagReplyInode  = unix.SizeofNlMsghdr + 68
)

// OwnersSocket must be called in the host's network namespace. The socket numbers
// users as the caller's user namespace does, whoever reads it later.
func OwnersSocket() (*os.File, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return nil, fmt.Errorf("%w: %w; %s", errNoOwners, err, loadOwners)
	}
	return os.NewFile(uintptr(fd), "owners"), nil
}

// NewOwners admits the clients of these users.
func NewOwners(socket *os.File, admitted ...uint32) *Owners {
	o := &Owners{socket: socket, admitted: admitted}
	// An agent that was killed may have left an answer, which is not to the next question.
	for o.receive() != nil {
	}
	return o
}

func (o *Owners) receive() []byte {
	reply := make([]byte, diagReplySize)
	n, _, err := unix.Recvfrom(int(o.socket.Fd()), reply, unix.MSG_DONTWAIT)
	if err != nil {
		return nil
	}
	return reply[:n]
}

// admits reports whether an admitted user holds the socket at client that talks to
// server. A socket that is already closed has no owner to show.
func (o *Owners) admits(protocol byte, client, server netip.AddrPort) bool {
	reply := o.lookUp(protocol, client, server)
	if reply == nil {
		return false
	}
	// With no such connection the kernel offers a listener on the client's port.
	if protocol == unix.IPPROTO_TCP && binary.BigEndian.Uint16(reply[diagReplyID+2:]) != server.Port() {
		return false
	}
	// The remains of a closed socket have no inode, and show UID 0 whoever made them.
	return binary.NativeEndian.Uint32(reply[diagReplyInode:]) != 0 && slices.Contains(o.admitted, binary.NativeEndian.Uint32(reply[diagReplyUID:]))
}

// knows reports whether the kernel can look up listener, and so its clients.
func (o *Owners) knows(protocol byte, listener int) bool {
	address := sock.Local(listener)
	return o.lookUp(protocol, address, netip.AddrPortFrom(address.Addr(), 0)) != nil
}

func (o *Owners) lookUp(protocol byte, local, remote netip.AddrPort) []byte {
	var request [diagRequestSize]byte
	binary.NativeEndian.PutUint32(request[0:], diagRequestSize)
	binary.NativeEndian.PutUint16(request[4:], unix.SOCK_DIAG_BY_FAMILY)
	binary.NativeEndian.PutUint16(request[6:], unix.NLM_F_REQUEST)
	request[unix.SizeofNlMsghdr], request[unix.SizeofNlMsghdr+1] = unix.AF_INET6, protocol
	if local.Addr().Is4() {
		request[unix.SizeofNlMsghdr] = unix.AF_INET
	}
	if protocol == unix.IPPROTO_UDP {
		local, remote = remote, local // The kernel reads them the other way round for UDP.
	}
	const loopbackIndex, anyCookie = 1, ^uint64(0)
	id := request[diagRequestID:]
	binary.BigEndian.PutUint16(id[0:], local.Port())
	binary.BigEndian.PutUint16(id[2:], remote.Port())
	copy(id[4:], local.Addr().AsSlice())
	copy(id[20:], remote.Addr().AsSlice())
	binary.NativeEndian.PutUint32(id[36:], loopbackIndex)
	binary.NativeEndian.PutUint64(id[40:], anyCookie)

	o.mu.Lock()
	defer o.mu.Unlock()
	// The kernel answers within the write.
	if _, err := o.socket.Write(request[:]); err != nil {
		return nil
	}
	reply := o.receive()
	if len(reply) < diagReplySize || binary.NativeEndian.Uint16(reply[4:]) != unix.SOCK_DIAG_BY_FAMILY {
		return nil
	}
	return reply
}

// Listen returns a TCP listener on loopback that drops the clients of other users.
func (o *Owners) Listen(address netip.AddrPort) (net.Listener, error) {
	l, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(address))
	if err != nil {
		return nil, err
	} else if o.lookUp(unix.IPPROTO_TCP, address, netip.AddrPortFrom(address.Addr(), 0)) == nil {
		l.Close()
		return nil, fmt.Errorf("%w; %s", errNoOwners, loadOwners)
	}
	return o.Guard(l), nil
}

// Guard is Listen for a listener that is open already.
func (o *Owners) Guard(l *net.TCPListener) net.Listener {
	address := l.Addr().(*net.TCPAddr).AddrPort()
	return ownersListener{l, o, netip.AddrPortFrom(address.Addr().Unmap(), address.Port())}
}

type ownersListener struct {
	*net.TCPListener
	owners  *Owners
	address netip.AddrPort
}

func (l ownersListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.TCPListener.Accept()
		if err != nil || l.owners.admits(unix.IPPROTO_TCP, conn.RemoteAddr().(*net.TCPAddr).AddrPort(), l.address) {
			return conn, err
		}
		conn.Close()
	}
}
