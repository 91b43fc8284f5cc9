package probe

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"kelp/internal/host/net/resolvconf"
)

// Ranges lists the address ranges that mean something to the host: its routes,
// in every table, and its name servers.
func Ranges() ([]netip.Prefix, error) {
	routes, err := netlink.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{Table: unix.RT_TABLE_UNSPEC}, netlink.RT_FILTER_TABLE)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return nil, fmt.Errorf("list the host's routes: %w", err)
	}
	var ranges []netip.Prefix
	add := func(ip net.IP, bits int) {
		if addr, ok := netip.AddrFromSlice(ip); ok {
			addr = addr.Unmap()
			ranges = append(ranges, netip.PrefixFrom(addr, min(bits, addr.BitLen())))
		}
	}
	for _, route := range routes {
		add(route.Gw, 128)
		if route.Dst == nil {
			continue
		}
		// A VPN's 0.0.0.0/1 is a default route in all but name.
		if bits, _ := route.Dst.Mask.Size(); bits >= 8 {
			add(route.Dst.IP, bits)
		}
	}
	for _, server := range resolvconf.Read(resolvconf.Path).Servers {
		add(server.AsSlice(), 128)
	}
	slices.SortFunc(ranges, netip.Prefix.Compare)
	return slices.Compact(ranges), nil
}
