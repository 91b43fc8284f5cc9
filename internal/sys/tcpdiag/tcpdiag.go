// Package tcpdiag lists the TCP sockets that are in some states. Package netlink
// can only list all of them, which is slow on a busy host.
package tcpdiag

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// States is a set of TCP's states.
type States uint32

// Some sets.
const (
	Listening States = 1 << unix.BPF_TCP_LISTEN
	// Open sockets can still send, or wait for the last packet of a client's handshake.
	Open States = 1<<unix.BPF_TCP_SYN_RECV | 1<<unix.BPF_TCP_ESTABLISHED | 1<<unix.BPF_TCP_CLOSE_WAIT
	// Closing sockets have been closed, and their peers have not yet acknowledged all that they sent.
	Closing States = 1<<unix.BPF_TCP_FIN_WAIT1 | 1<<unix.BPF_TCP_CLOSING | 1<<unix.BPF_TCP_LAST_ACK
)

// Socket is a socket's addresses, of which none is a mapped one.
type Socket struct{ Local, Peer netip.AddrPort }

// List returns the sockets of the calling thread's network namespace.
func List(states States) (all []Socket, _ error) {
	// The sizes and offsets are those of the kernel's inet_diag_req_v2 and inet_diag_msg.
	const requestSize, statesOffset = 56, 4
	for family, size := range map[byte]int{unix.AF_INET: 4, unix.AF_INET6: 16} {
		query := make([]byte, requestSize)
		query[0], query[1] = family, unix.IPPROTO_TCP
		binary.NativeEndian.PutUint32(query[statesOffset:], uint32(states))
		request := nl.NewNetlinkRequest(unix.SOCK_DIAG_BY_FAMILY, unix.NLM_F_DUMP)
		request.AddRawData(query)
		answers, err := request.Execute(unix.NETLINK_SOCK_DIAG, unix.SOCK_DIAG_BY_FAMILY)
		if err != nil && !errors.Is(err, nl.ErrDumpInterrupted) {
			return nil, fmt.Errorf("list TCP sockets: %w; ask an admin to run: modprobe tcp_diag", err)
		}
		for _, answer := range answers {
			end := func(portOffset, addressOffset int) netip.AddrPort {
				address, _ := netip.AddrFromSlice(answer[addressOffset:][:size])
				return netip.AddrPortFrom(address.Unmap(), binary.BigEndian.Uint16(answer[portOffset:]))
			}
			all = append(all, Socket{Local: end(4, 8), Peer: end(6, 24)})
		}
	}
	return all, nil
}
