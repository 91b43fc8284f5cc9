package packet

const (
	vxlanSize    = 8
	ethernetSize = 14
	typeIPv4     = 0x0800
	udpChecksum  = 6
)

// FinishVXLAN completes the TCP or UDP checksum inside a VXLAN datagram, if its
// sender left that to a network card. Between containers or virtual machines
// there is none, and only the receiving kernel would know to overlook it. A
// checksum that is wrong in any other way stays wrong.
func FinishVXLAN(datagram []byte) {
	const headers = vxlanSize + ethernetSize
	if len(datagram) < headers || be.Uint16(datagram[headers-2:]) != typeIPv4 {
		return
	}
	src, dst, protocol, payload, ok := parseIP(datagram[headers:])
	field := tcpChecksum
	if protocol == protoUDP {
		field = udpChecksum
	}
	if !ok || protocol != protoTCP && protocol != protoUDP || len(payload) < field+2 {
		return
	}
	if be.Uint16(payload[field:]) == ^fold(pseudoHeader(src, dst, protocol, len(payload))) {
		finish(payload, field)
	}
}

// finish adds payload to the checksum in it, which covers the pseudo-header so far.
func finish(payload []byte, field int) {
	checksum := fold(sum(payload))
	if checksum == 0 {
		checksum = 0xffff // To UDP, 0 means none.
	}
	be.PutUint16(payload[field:], checksum)
}
