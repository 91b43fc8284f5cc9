package transit

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
)

// These act on the calling thread's namespace.

func (s Spec) sysctls(values map[string]string) error {
	for name, value := range values {
		if strings.HasPrefix(name, "ipv6/") && !s.IPv6 {
			continue
		}
		if err := os.WriteFile("/proc/sys/net/"+name, []byte(value), 0); err != nil {
			return err
		}
	}
	return nil
}

// bringUp starts loopback and the link called name.
func bringUp(name string) (lo, link netlink.Link, err error) {
	var links [2]netlink.Link
	for i, name := range []string{"lo", name} {
		if links[i], err = netlink.LinkByName(name); err == nil {
			err = netlink.LinkSetUp(links[i])
		}
		if err != nil {
			return nil, nil, fmt.Errorf("bring %s up: %w", name, err)
		}
	}
	// A tap device or a kernel before 6.3 keeps to 64 KiB, which is only slower.
	_ = netlink.LinkSetGSOIPv4MaxSize(links[1], burstSize)
	return links[0], links[1], nil
}

func addAddress(link netlink.Link, a netip.Addr) error {
	return describe(netlink.AddrAdd(link, &netlink.Addr{IPNet: netipx.AddrIPNet(a), Flags: unix.IFA_F_NODAD}), "address", a)
}

// addNeighbour spares the first packet a wait for ARP or neighbour discovery.
func addNeighbour(link netlink.Link, a netip.Addr, mac net.HardwareAddr) error {
	n := &netlink.Neigh{LinkIndex: link.Attrs().Index, State: netlink.NUD_PERMANENT, IP: a.AsSlice(), HardwareAddr: mac}
	return describe(netlink.NeighSet(n), "neighbour", a)
}

// addRoutes routes ranges through the neighbour via.
func addRoutes(link netlink.Link, via netip.Addr, ranges ...netip.Prefix) error {
	index := link.Attrs().Index
	if err := netlink.RouteReplace(&netlink.Route{LinkIndex: index, Dst: netipx.AddrIPNet(via), Scope: netlink.SCOPE_LINK}); err != nil {
		return describe(err, "route to", via)
	}
	for _, r := range ranges {
		if err := netlink.RouteReplace(&netlink.Route{LinkIndex: index, Dst: netipx.PrefixIPNet(r), Gw: via.AsSlice()}); err != nil {
			return describe(err, "route to", r)
		}
	}
	return nil
}

func addLocal(lo netlink.Link, table int, r netip.Prefix) error {
	route := &netlink.Route{LinkIndex: lo.Attrs().Index, Dst: netipx.PrefixIPNet(r), Table: table, Type: unix.RTN_LOCAL, Scope: netlink.SCOPE_HOST}
	return describe(netlink.RouteAdd(route), "local route to", r)
}

// addLocalRule makes local the packets of like's IP version that match selects.
func addLocalRule(like netip.Addr, match func(*netlink.Rule)) error {
	rule := netlink.NewRule()
	rule.Table, rule.Family = localTable, int(family(like))
	match(rule)
	return describe(netlink.RuleAdd(rule), "routing rule for", everything(like))
}

func describe(err error, what string, subject fmt.Stringer) error {
	if err != nil {
		return fmt.Errorf("add the %s %s: %w", what, subject, err)
	}
	return nil
}

func single(a netip.Addr) netip.Prefix { return netip.PrefixFrom(a, a.BitLen()) }

func everything(like netip.Addr) netip.Prefix { return netip.PrefixFrom(like, 0).Masked() }
