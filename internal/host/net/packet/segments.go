package packet

import "bytes"

// These act on packets in the form that Pack gives.

const (
	flagPSH = 0x08
	flagCWR = 0x80
)

// burst is a TCP packet with data, of one segment or many.
type burst struct {
	ip, tcp, data []byte
	segment       int
}

func parseBurst(b []byte) (p burst, ok bool) {
	_, _, tcp := plainTCP(b)
	if tcp == nil {
		return p, false
	}
	size := int(tcp[12]>>4) * 4
	p = burst{b[:len(b)-len(tcp)], tcp[:size], tcp[size:], int(be.Uint16(tcp[tcpChecksum:]))}
	if p.segment < minSegment || p.segment > len(p.data) {
		p.segment = len(p.data)
	}
	return p, len(p.data) > 0
}

// Segments counts the segments of a TCP burst. Any other packet counts as one.
func Segments(b []byte) int {
	p, ok := parseBurst(b)
	if !ok {
		return 1
	}
	return (len(p.data) + p.segment - 1) / p.segment
}

// AppendSegment appends a segment of the TCP burst b as a packet. The first has the number 0.
func AppendSegment(to, b []byte, number int) []byte {
	p, _ := parseBurst(b)
	start, end := number*p.segment, min((number+1)*p.segment, len(p.data))
	at := len(to)
	to = append(append(to, b[:len(b)-len(p.data)]...), p.data[start:end]...)
	ip, tcp := to[at:], to[at+len(p.ip):]
	be.PutUint32(tcp[4:], be.Uint32(tcp[4:])+uint32(start))
	be.PutUint16(tcp[tcpChecksum:], 0)
	if start > 0 {
		tcp[13] &^= flagCWR
	}
	if end < len(p.data) {
		tcp[13] &^= flagFIN | flagPSH
	}
	if ip[0]>>4 == 4 {
		be.PutUint16(ip[4:], be.Uint16(ip[4:])+uint16(number))
	}
	setLength(ip, len(p.ip))
	return to
}

// Join appends the data of next to b, if next is the following segment of the same
// burst and b stays within limit bytes. Otherwise it changes nothing.
func Join(b, next []byte, limit int) (_ []byte, joined bool) {
	p, ok := parseBurst(b)
	if !ok || p.tcp[13] != flagACK || p.segment < minSegment || len(p.data)%p.segment != 0 {
		return b, false
	}
	q, ok := parseBurst(next)
	if !ok || len(q.data) > q.segment || len(q.data) > p.segment || len(b)+len(q.data) > limit ||
		q.tcp[13]&^flagPSH != flagACK || be.Uint32(q.tcp[4:]) != be.Uint32(p.tcp[4:])+uint32(len(p.data)) || !sameHeaders(p, q) {
		return b, false
	}
	p.tcp[13] = q.tcp[13]
	be.PutUint16(p.tcp[tcpChecksum:], uint16(p.segment))
	b = append(b, q.data...)
	setLength(b, len(p.ip))
	return b, true
}

// sameHeaders overlooks lengths, checksums, the IPv4 ID, the sequence number and TCP's flags.
func sameHeaders(p, q burst) bool {
	same := func(a, b []byte, from, to int) bool { return bytes.Equal(a[from:to], b[from:to]) }
	if len(p.ip) != len(q.ip) || len(p.tcp) != len(q.tcp) ||
		!same(p.tcp, q.tcp, 0, 4) || !same(p.tcp, q.tcp, 8, 13) || !same(p.tcp, q.tcp, 14, 16) || !same(p.tcp, q.tcp, 18, len(p.tcp)) {
		return false
	}
	if p.ip[0]>>4 == 6 {
		return same(p.ip, q.ip, 0, 4) && same(p.ip, q.ip, 6, ipv6Size)
	}
	return same(p.ip, q.ip, 0, 2) && same(p.ip, q.ip, 6, 10) && same(p.ip, q.ip, 12, len(p.ip))
}

// setLength makes the IP header, of size bytes, agree with the packet's length.
func setLength(b []byte, size int) {
	if b[0]>>4 == 6 {
		be.PutUint16(b[4:], uint16(len(b)-ipv6Size))
		return
	}
	be.PutUint16(b[2:], uint16(len(b)))
	be.PutUint16(b[10:], 0)
	be.PutUint16(b[10:], fold(sum(b[:size])))
}
