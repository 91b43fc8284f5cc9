// Package conntrack asks the kernel where NAT has sent a TCP connection. Package netlink can only list all connections.
package conntrack

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"
	"syscall"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Socket opens a socket for the table of the calling thread's network namespace.
func Socket() (*os.File, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_NETFILTER)
	if err != nil {
		return nil, fmt.Errorf("reach connection tracking: %w", err)
	}
	return os.NewFile(uintptr(fd), "conntrack"), nil
}

// Table is the connections of one network namespace. It is safe for concurrent use.
type Table struct {
	// Socket is from the function Socket.
	Socket *os.File

	mu     sync.Mutex
	buffer []byte
}

var errUnreadable = errors.New("the kernel's answer names no connection")

// Translated returns the two ends of a client's connection as its server sees them.
func (t *Table) Translated(client, server netip.AddrPort) (seenClient, seenServer netip.AddrPort, _ error) {
	family, sourceKind, destinationKind := byte(unix.AF_INET), nl.CTA_IP_V4_SRC, nl.CTA_IP_V4_DST
	if client.Addr().Is6() {
		family, sourceKind, destinationKind = unix.AF_INET6, nl.CTA_IP_V6_SRC, nl.CTA_IP_V6_DST
	}
	tuple := nl.NewRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_ORIG, nil)
	ip, protocol := tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_IP, nil), tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_PROTO, nil)
	ip.AddRtAttr(sourceKind, client.Addr().AsSlice())
	ip.AddRtAttr(destinationKind, server.Addr().AsSlice())
	protocol.AddRtAttr(nl.CTA_PROTO_NUM, []byte{unix.IPPROTO_TCP})
	protocol.AddRtAttr(nl.CTA_PROTO_SRC_PORT, nl.BEUint16Attr(client.Port()))
	protocol.AddRtAttr(nl.CTA_PROTO_DST_PORT, nl.BEUint16Attr(server.Port()))
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_CTNETLINK<<8|nl.IPCTNL_MSG_CT_GET, 0)
	request.AddData(&nl.Nfgenmsg{NfgenFamily: family})
	request.AddData(tuple)

	t.mu.Lock()
	defer t.mu.Unlock()
	answer, err := t.ask(request)
	if err != nil {
		return seenClient, seenServer, err
	}
	reply := attribute(answer[nl.SizeofNfgenmsg:], nl.CTA_TUPLE_REPLY)
	end := func(addressKind, portKind int) netip.AddrPort {
		address, ok := netip.AddrFromSlice(attribute(attribute(reply, nl.CTA_TUPLE_IP), addressKind))
		if port := attribute(attribute(reply, nl.CTA_TUPLE_PROTO), portKind); ok && len(port) == 2 {
			return netip.AddrPortFrom(address, binary.BigEndian.Uint16(port))
		}
		err = errUnreadable
		return netip.AddrPort{}
	}
	seenClient, seenServer = end(destinationKind, nl.CTA_PROTO_DST_PORT), end(sourceKind, nl.CTA_PROTO_SRC_PORT)
	return seenClient, seenServer, err
}

// ask never waits, since the kernel answers within the write.
func (t *Table) ask(request *nl.NetlinkRequest) (answer []byte, err error) {
	if t.buffer == nil {
		t.buffer = make([]byte, 8<<10)
	}
	fd := int(t.Socket.Fd())
	// A process that was killed may have left an answer, which is not to this question.
	for err == nil {
		_, _, err = unix.Recvfrom(fd, t.buffer, unix.MSG_DONTWAIT)
	}
	if _, err := unix.Write(fd, request.Serialize()); err != nil {
		return nil, err
	}
	size, _, err := unix.Recvfrom(fd, t.buffer, unix.MSG_DONTWAIT)
	switch {
	case err != nil:
		return nil, err
	case size < unix.SizeofNlMsghdr+4:
		return nil, errUnreadable
	case binary.NativeEndian.Uint16(t.buffer[4:]) == unix.NLMSG_ERROR:
		return nil, syscall.Errno(-int32(binary.NativeEndian.Uint32(t.buffer[unix.SizeofNlMsghdr:])))
	}
	return t.buffer[unix.SizeofNlMsghdr:size], nil
}

func attribute(list []byte, kind int) []byte {
	all, _ := nl.ParseRouteAttr(list)
	for _, a := range all {
		if int(a.Attr.Type&nl.NLA_TYPE_MASK) == kind {
			return a.Value
		}
	}
	return nil
}
