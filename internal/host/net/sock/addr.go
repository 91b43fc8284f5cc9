package sock

import (
	"encoding/binary"
	"net/netip"
	"strconv"

	"golang.org/x/sys/unix"
)

// Addr is the kernel's form of an address of either IP version. Unlike
// unix.Sockaddr it needs no allocation. A zone is an interface's number.
type Addr [unix.SizeofSockaddrInet6]byte

// Set stores address, and returns its size.
func (a *Addr) Set(address netip.AddrPort) uint32 {
	*a = Addr{}
	binary.BigEndian.PutUint16(a[2:], address.Port())
	ip := address.Addr()
	if ip.Is4() {
		binary.NativeEndian.PutUint16(a[:], unix.AF_INET)
		*(*[4]byte)(a[4:]) = ip.As4()
		return unix.SizeofSockaddrInet4
	}
	binary.NativeEndian.PutUint16(a[:], unix.AF_INET6)
	*(*[16]byte)(a[8:]) = ip.As16()
	if ip.Zone() != "" {
		scope, _ := strconv.ParseUint(ip.Zone(), 10, 32)
		binary.NativeEndian.PutUint32(a[24:], uint32(scope))
	}
	return unix.SizeofSockaddrInet6
}

// Get returns the address, or the zero value if it is of neither version.
func (a *Addr) Get() netip.AddrPort {
	port := binary.BigEndian.Uint16(a[2:])
	switch binary.NativeEndian.Uint16(a[:]) {
	case unix.AF_INET:
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(a[4:])), port)
	case unix.AF_INET6:
		ip := netip.AddrFrom16([16]byte(a[8:]))
		if scope := binary.NativeEndian.Uint32(a[24:]); scope != 0 {
			ip = ip.WithZone(strconv.FormatUint(uint64(scope), 10))
		}
		return netip.AddrPortFrom(ip, port)
	}
	return netip.AddrPort{}
}
