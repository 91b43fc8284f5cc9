package packet

import "net/netip"

// Offload is the work that the kernel has left undone on a packet from a veth.
type Offload struct {
	// Partial is set if the checksum at Start+Field lacks the bytes from Start on.
	Partial      bool
	Start, Field int
	// Segment is the size of a TCP burst's segments, and 0 for a single packet.
	Segment int
	// Headers is the size of a TCP packet's headers.
	Headers int
}

const (
	optionEnd = 0
	optionNOP = 1
	optionMSS = 2
	// minSegment is the least that Linux uses.
	minSegment = 48
)

// plainTCP finds the segment in a packet that has no IPv6 extension header and
// is no fragment. It gives nil for any other.
func plainTCP(b []byte) (src, dst netip.Addr, tcp []byte) {
	src, dst, protocol, tcp, ok := parseIP(b)
	if !ok || protocol != protoTCP || len(tcp) < tcpSize || &tcp[len(tcp)-1] != &b[len(b)-1] {
		return src, dst, nil
	}
	if size := int(tcp[12]>>4) * 4; size < tcpSize || size > len(tcp) {
		return src, dst, nil
	}
	return src, dst, tcp
}

// Pack readies a packet for a tunnel that guards its integrity. A TCP burst
// stays whole, with its segment size in place of a checksum. Any other packet
// gets its checksum. Pack reports whether o fits the packet.
func Pack(b []byte, o Offload) bool {
	_, _, tcp := plainTCP(b)
	if o.Partial && (tcp == nil || o.Start != len(b)-len(tcp)) {
		if o.Start < 0 || o.Field < 0 || o.Start+o.Field+2 > len(b) {
			return false
		}
		finish(b[o.Start:], o.Field)
	}
	if tcp != nil {
		be.PutUint16(tcp[tcpChecksum:], uint16(o.Segment))
	}
	return true
}

// Unpack is the reverse of Pack. It also lowers the segment size that a SYN
// offers, so that a segment with its headers is no larger than mtu(its source).
func Unpack(b []byte, mtu func(netip.Addr) int) (o Offload) {
	src, dst, tcp := plainTCP(b)
	if tcp == nil {
		return o
	}
	size := int(tcp[12]>>4) * 4
	o = Offload{Partial: true, Start: len(b) - len(tcp), Field: tcpChecksum, Headers: len(b) - len(tcp) + size}
	if segment := int(be.Uint16(tcp[tcpChecksum:])); segment >= minSegment && segment < len(tcp)-size {
		o.Segment = segment
	}
	be.PutUint16(tcp[tcpChecksum:], ^fold(pseudoHeader(src, dst, protoTCP, len(tcp))))
	if tcp[13]&flagSYN != 0 {
		clampMSS(tcp[tcpSize:size], mtu(src)-o.Start-tcpSize)
	}
	return o
}

func clampMSS(options []byte, limit int) {
	for len(options) >= 4 && options[0] != optionEnd {
		size := int(options[1])
		switch {
		case options[0] == optionNOP:
			size = 1
		case size < 2 || size > len(options):
			return
		case options[0] == optionMSS && size == 4:
			be.PutUint16(options[2:], uint16(min(int(be.Uint16(options[2:])), limit)))
		}
		options = options[size:]
	}
}

// Destination is where an IP packet goes, or the zero value.
func Destination(b []byte) netip.Addr {
	switch {
	case len(b) >= ipv4Size && b[0]>>4 == 4:
		return netip.AddrFrom4([4]byte(b[16:]))
	case len(b) >= ipv6Size && b[0]>>4 == 6:
		return netip.AddrFrom16([16]byte(b[24:]))
	}
	return netip.Addr{}
}
