package sock

import (
	"encoding/binary"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

// These write a datagram's ancillary data, into a buffer that is aligned and
// has room.

// AppendSource sets the datagram's source address.
func AppendSource(extra []byte, from netip.Addr) []byte {
	if from.Is4() {
		var info [unix.SizeofInet4Pktinfo]byte
		*(*[4]byte)(info[4:]) = from.As4()
		return appendControl(extra, unix.SOL_IP, unix.IP_PKTINFO, info[:])
	}
	var info [unix.SizeofInet6Pktinfo]byte
	*(*[16]byte)(info[:]) = from.As16()
	return appendControl(extra, unix.SOL_IPV6, unix.IPV6_PKTINFO, info[:])
}

// AppendSegment makes the data a run of datagrams of this size.
func AppendSegment(extra []byte, size int) []byte {
	var segment [2]byte
	binary.NativeEndian.PutUint16(segment[:], uint16(size))
	return appendControl(extra, unix.SOL_UDP, unix.UDP_SEGMENT, segment[:])
}

func appendControl(extra []byte, level, kind int32, value []byte) []byte {
	start := len(extra)
	extra = extra[:start+unix.CmsgSpace(len(value))]
	h := (*unix.Cmsghdr)(unsafe.Pointer(&extra[start]))
	h.Level, h.Type = level, kind
	h.SetLen(unix.CmsgLen(len(value)))
	copy(extra[start+unix.SizeofCmsghdr:], value)
	return extra
}

// PacketInfo is the destination that an IP_PKTINFO or IPV6_PKTINFO message
// gives. For any other it is the zero value.
func PacketInfo(h *unix.Cmsghdr, value []byte) netip.Addr {
	switch {
	case h.Level == unix.SOL_IP && h.Type == unix.IP_PKTINFO:
		return netip.AddrFrom4([4]byte(value[8:]))
	case h.Level == unix.SOL_IPV6 && h.Type == unix.IPV6_PKTINFO:
		return netip.AddrFrom16([16]byte(value))
	}
	return netip.Addr{}
}
