package ingress

import (
	"encoding/binary"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"kelp/internal/net/sock"
)

// owners asks the kernel whose socket a client on loopback is. The agent is
// root of a user namespace, so the cluster's owner shows as UID 0, and other
// users, the host's root among them, as the overflow UID.
type owners struct {
	fd  int
	uid uint32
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

// newOwners must be called in the host's network namespace.
func newOwners() (*owners, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return nil, fmt.Errorf("%w: %w; %s", errNoOwners, err, loadOwners)
	}
	return &owners{fd, uint32(unix.Geteuid())}, nil
}

// admits reports whether the owner holds the socket at client that talks to
// server. A socket that is already closed has no owner to show.
func (o *owners) admits(protocol byte, client, server netip.AddrPort) bool {
	reply := o.lookUp(protocol, client, server)
	if reply == nil {
		return false
	}
	// With no such connection the kernel offers a listener on the client's port.
	if protocol == unix.IPPROTO_TCP && binary.BigEndian.Uint16(reply[diagReplyID+2:]) != server.Port() {
		return false
	}
	// The remains of a closed socket have no inode, and show UID 0 whoever made them.
	return binary.NativeEndian.Uint32(reply[diagReplyInode:]) != 0 && binary.NativeEndian.Uint32(reply[diagReplyUID:]) == o.uid
}

// knows reports whether the kernel can look up listener, and so its clients.
func (o *owners) knows(protocol byte, listener int) bool {
	address := sock.Local(listener)
	return o.lookUp(protocol, address, netip.AddrPortFrom(address.Addr(), 0)) != nil
}

func (o *owners) lookUp(protocol byte, local, remote netip.AddrPort) []byte {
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

	// The kernel answers within the write.
	if _, err := unix.Write(o.fd, request[:]); err != nil {
		return nil
	}
	reply := make([]byte, diagReplySize)
	if n, err := unix.Read(o.fd, reply); err != nil || n < diagReplySize || binary.NativeEndian.Uint16(reply[4:]) != unix.SOCK_DIAG_BY_FAMILY {
		return nil
	}
	return reply
}
