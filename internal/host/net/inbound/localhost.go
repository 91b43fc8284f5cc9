package inbound

import (
	"errors"
	"net"
	"net/netip"
	"syscall"
)

// ListenLocalhost is Listen on both addresses of localhost, so that no other user can have one of them.
func (o *Owners) ListenLocalhost(port uint16) ([]net.Listener, error) {
	v4, err := o.Listen(netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), port))
	if err != nil {
		return nil, err
	}
	v6, err := o.Listen(netip.AddrPortFrom(netip.IPv6Loopback(), port))
	if errors.Is(err, syscall.EADDRNOTAVAIL) || errors.Is(err, syscall.EAFNOSUPPORT) {
		return []net.Listener{v4}, nil
	} else if err != nil {
		v4.Close()
		return nil, err
	}
	return []net.Listener{v4, v6}, nil
}
