package packet

import "net/netip"

const icmpSize = 8

// Quote is what an ICMP error repeats of the packet that caused it.
type Quote struct {
	Src, Dst netip.Addr
	protocol byte
	size     int
	head     [8]byte
}

// QuoteUDP quotes a datagram.
func QuoteUDP(src, dst netip.AddrPort) Quote {
	q := Quote{Src: src.Addr(), Dst: dst.Addr(), protocol: protoUDP, size: 8}
	be.PutUint16(q.head[0:], src.Port())
	be.PutUint16(q.head[2:], dst.Port())
	be.PutUint16(q.head[4:], 8)
	return q
}

// Failure is why a packet was not delivered.
type Failure int

// The failures that ICMP can report.
const (
	NoRoute Failure = iota
	NoHost
	NoPort
	Prohibited
)

var (
	codes4 = [...]byte{NoRoute: 0, NoHost: 1, NoPort: 3, Prohibited: 13}
	codes6 = [...]byte{NoRoute: 0, NoHost: 3, NoPort: 4, Prohibited: 1}
)

// AppendUnreachable appends the IP packet by which router reports a failure to
// the sender of the quoted packet.
func (q Quote) AppendUnreachable(b []byte, router netip.Addr, why Failure) []byte {
	protocol, kind, code, quoted := byte(protoICMP), byte(3), codes4[why], ipv4Size
	if q.Src.Is6() {
		protocol, kind, code, quoted = protoICMPv6, 1, codes6[why], ipv6Size
	}
	b = appendIP(b, router, q.Src, protocol, icmpSize+quoted+len(q.head))
	start := len(b)
	b = append(b, kind, code, 0, 0, 0, 0, 0, 0)
	b = append(appendIP(b, q.Src, q.Dst, q.protocol, q.size), q.head[:]...)
	seal(b[start:], 2, router, q.Src, protocol)
	return b
}

// Echo is an ICMP echo message, without its IP header.
type Echo []byte

func echoTypes(a netip.Addr) (protocol, request, reply byte) {
	if a.Is6() {
		return protoICMPv6, 128, 129
	}
	return protoICMP, 8, 0
}

// ParseEchoRequest reads what a raw ICMP socket received from src: for IPv4 a
// packet, for IPv6 only the message.
func ParseEchoRequest(b []byte, src netip.Addr) (e Echo, ok bool) {
	if src.Is4() {
		if _, _, _, b, ok = parseIP(b); !ok {
			return nil, false
		}
	}
	_, request, _ := echoTypes(src)
	return b, len(b) >= icmpSize && b[0] == request && b[1] == 0
}

// ID tells one run of ping from another.
func (e Echo) ID() uint16 { return be.Uint16(e[4:]) }

// MakeReply turns a request or a reply into the reply from src to dst's ping
// with this ID. It reports whether e was long enough to be either.
func (e Echo) MakeReply(src, dst netip.Addr, id uint16) bool {
	if len(e) < icmpSize {
		return false
	}
	protocol, _, reply := echoTypes(src)
	e[0] = reply
	be.PutUint16(e[4:], id)
	seal(e, 2, src, dst, protocol)
	return true
}

// Quote quotes e as the request from src's ping with this ID.
func (e Echo) Quote(src, dst netip.Addr, id uint16) Quote {
	protocol, request, _ := echoTypes(src)
	q := Quote{Src: src, Dst: dst, protocol: protocol, size: max(len(e), icmpSize)}
	copy(q.head[:], e)
	q.head[0] = request
	be.PutUint16(q.head[4:], id)
	return q
}
