package inbound

import (
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"kelp/internal/host/net/access"
)

// hostAddresses remembers the host's main address for each unspecified one.
type hostAddresses map[netip.Addr]netip.Addr

// reachable is the best address at which to reach a listener that is bound to a.
func (h *hostAddresses) reachable(a netip.Addr) netip.Addr {
	if !a.IsUnspecified() {
		return a
	}
	if *h == nil {
		*h = hostAddresses{}
	}
	if _, known := (*h)[a]; !known {
		(*h)[a] = mainAddress(a)
	}
	return (*h)[a]
}

// mainAddress prefers the link of the default route, then any link, then
// loopback, which is also the answer if the host cannot be asked.
func mainAddress(like netip.Addr) netip.Addr {
	family := unix.AF_INET6
	if like.Is4() {
		family = unix.AF_INET
	}
	mainLink := 0
	if routes, _ := netlink.RouteListFiltered(family, &netlink.Route{}, netlink.RT_FILTER_DST); len(routes) > 0 {
		mainLink = routes[0].LinkIndex
	}
	best := access.Loopback(like)
	addresses, _ := netlink.AddrList(nil, family)
	for _, candidate := range addresses {
		a, _ := netip.AddrFromSlice(candidate.IP)
		temporary := like.Is6() && candidate.Flags&unix.IFA_F_TEMPORARY != 0
		if a = a.Unmap(); !a.IsGlobalUnicast() || temporary {
			continue
		}
		if candidate.LinkIndex == mainLink {
			return a
		}
		if best.IsLoopback() {
			best = a
		}
	}
	return best
}
