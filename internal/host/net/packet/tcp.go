package packet

import "net/netip"

const (
	tcpSize    = 20
	tcpMaxSize = 60
	// tcpChecksum is an offset in the header.
	tcpChecksum = 16

	flagFIN = 0x01
	flagSYN = 0x02
	flagRST = 0x04
	flagACK = 0x10
)

// SYN is the first segment of a connection, less any data, which its sender
// repeats once the connection stands.
type SYN struct {
	Src, Dst netip.AddrPort
	size     int
	header   [tcpMaxSize]byte
}

// ParseSYN reads an IP packet, which may be cut short after the TCP header. It
// checks no checksum, since a packet from a veth has none yet.
func ParseSYN(b []byte) (s SYN, ok bool) {
	src, dst, protocol, tcp, ok := parseIP(b)
	if !ok || protocol != protoTCP || len(tcp) < tcpSize || tcp[13]&(flagFIN|flagSYN|flagRST|flagACK) != flagSYN {
		return s, false
	}
	size := int(tcp[12]>>4) * 4
	if size < tcpSize || size > len(tcp) {
		return s, false
	}
	s.Src, s.Dst = netip.AddrPortFrom(src, be.Uint16(tcp)), netip.AddrPortFrom(dst, be.Uint16(tcp[2:]))
	s.size = copy(s.header[:], tcp[:size])
	return s, true
}

// Append appends the SYN as an IP packet.
func (s *SYN) Append(b []byte) []byte {
	return appendTCP(b, s.Src.Addr(), s.Dst.Addr(), s.header[:s.size])
}

// AppendReset appends the IP packet by which a closed port answers the SYN.
func (s *SYN) AppendReset(b []byte) []byte {
	var header [tcpSize]byte
	be.PutUint16(header[0:], s.Dst.Port())
	be.PutUint16(header[2:], s.Src.Port())
	be.PutUint32(header[8:], be.Uint32(s.header[4:])+1)
	header[12], header[13] = tcpSize/4<<4, flagRST|flagACK
	return appendTCP(b, s.Dst.Addr(), s.Src.Addr(), header[:])
}

// Quote is the SYN as an ICMP error quotes it.
func (s *SYN) Quote() Quote {
	return Quote{s.Src.Addr(), s.Dst.Addr(), protoTCP, s.size, [8]byte(s.header[:])}
}

func appendTCP(b []byte, src, dst netip.Addr, header []byte) []byte {
	b = append(appendIP(b, src, dst, protoTCP, len(header)), header...)
	seal(b[len(b)-len(header):], tcpChecksum, src, dst, protoTCP)
	return b
}
