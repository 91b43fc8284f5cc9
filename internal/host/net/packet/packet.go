// Package packet reads and writes the few packets that the agent handles
// itself: the first SYN of a connection, refusals, and echoes; and it readies
// packets for the mesh. Input comes from pods, and may be anything.
package packet

import (
	"encoding/binary"
	"net/netip"
)

const (
	protoICMP   = 1
	protoTCP    = 6
	protoUDP    = 17
	protoICMPv6 = 58

	ipv4Size = 20
	ipv6Size = 40
	hopLimit = 64
)

var be = binary.BigEndian

// parseIP splits a packet that is whole or cut short, but not a fragment.
func parseIP(b []byte) (src, dst netip.Addr, protocol byte, payload []byte, ok bool) {
	switch {
	case len(b) >= ipv4Size && b[0]>>4 == 4:
		start, end := int(b[0]&0xf)*4, min(int(be.Uint16(b[2:])), len(b))
		if fragment := be.Uint16(b[6:])&0x3fff != 0; fragment || start < ipv4Size || start > end {
			return
		}
		return netip.AddrFrom4([4]byte(b[12:])), netip.AddrFrom4([4]byte(b[16:])), b[9], b[start:end], true
	case len(b) >= ipv6Size && b[0]>>4 == 6:
		end := min(ipv6Size+int(be.Uint16(b[4:])), len(b))
		return netip.AddrFrom16([16]byte(b[8:])), netip.AddrFrom16([16]byte(b[24:])), b[6], b[ipv6Size:end], true
	}
	return
}

// appendIP appends the header of a packet with size bytes of payload.
func appendIP(b []byte, src, dst netip.Addr, protocol byte, size int) []byte {
	if src.Is6() {
		s, d := src.As16(), dst.As16()
		b = append(b, 0x60, 0, 0, 0, byte(size>>8), byte(size), protocol, hopLimit)
		return append(append(b, s[:]...), d[:]...)
	}
	start, s, d := len(b), src.As4(), dst.As4()
	size += ipv4Size
	const dontFragment = 0x40
	b = append(b, 0x45, 0, byte(size>>8), byte(size), 0, 0, dontFragment, 0, hopLimit, protocol, 0, 0)
	b = append(append(b, s[:]...), d[:]...)
	be.PutUint16(b[start+10:], fold(sum(b[start:])))
	return b
}

// seal fills in the checksum at offset in a packet's payload.
func seal(payload []byte, offset int, src, dst netip.Addr, protocol byte) {
	payload[offset], payload[offset+1] = 0, 0
	total := sum(payload)
	if protocol != protoICMP {
		total += pseudoHeader(src, dst, protocol, len(payload))
	}
	be.PutUint16(payload[offset:], fold(total))
}

func pseudoHeader(src, dst netip.Addr, protocol byte, size int) uint64 {
	s, d, skip := src.As16(), dst.As16(), 16-src.BitLen()/8
	return sum(s[skip:]) + sum(d[skip:]) + uint64(protocol) + uint64(size)
}

func sum(b []byte) (total uint64) {
	for ; len(b) >= 8; b = b[8:] {
		words := be.Uint64(b)
		total += words>>32 + words&0xffffffff
	}
	for ; len(b) >= 2; b = b[2:] {
		total += uint64(be.Uint16(b))
	}
	if len(b) == 1 {
		total += uint64(b[0]) << 8
	}
	return total
}

func fold(total uint64) uint16 {
	for total > 0xffff {
		total = total>>16 + total&0xffff
	}
	return ^uint16(total)
}
