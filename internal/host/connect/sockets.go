package connect

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Sets of TCP's states.
const (
	listening = 1 << netlink.TCP_LISTEN
	// closing sockets have been closed, and their peers have not yet acknowledged all that they sent.
	closing = 1<<netlink.TCP_FIN_WAIT1 | 1<<netlink.TCP_CLOSING | 1<<netlink.TCP_LAST_ACK
)

// tcpSockets returns the local addresses of the calling thread's network namespace's sockets
// in these states. Package netlink can only list all of them, which is slow on a busy host.
func tcpSockets(states uint32) (local []netip.AddrPort, _ error) {
	// The sizes and offsets are those of the kernel's inet_diag_req_v2 and inet_diag_msg.
	const requestSize, statesOffset, portOffset, addressOffset = 56, 4, 4, 8
	for family, size := range map[byte]int{unix.AF_INET: 4, unix.AF_INET6: 16} {
		query := make([]byte, requestSize)
		query[0], query[1] = family, unix.IPPROTO_TCP
		binary.NativeEndian.PutUint32(query[statesOffset:], states)
		request := nl.NewNetlinkRequest(unix.SOCK_DIAG_BY_FAMILY, unix.NLM_F_DUMP)
		request.AddRawData(query)
		answers, err := request.Execute(unix.NETLINK_SOCK_DIAG, unix.SOCK_DIAG_BY_FAMILY)
		if err != nil && !errors.Is(err, nl.ErrDumpInterrupted) {
			return nil, fmt.Errorf("list TCP sockets: %w; ask an admin to run: modprobe tcp_diag", err)
		}
		for _, answer := range answers {
			address, _ := netip.AddrFromSlice(answer[addressOffset:][:size])
			local = append(local, netip.AddrPortFrom(address.Unmap(), binary.BigEndian.Uint16(answer[portOffset:])))
		}
	}
	return local, nil
}
