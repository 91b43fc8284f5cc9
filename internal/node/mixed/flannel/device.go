package flannel

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/safchain/ethtool"
	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"kelp/internal/contract/mixed"
	"kelp/internal/contract/mixed/mixedapi"
	"kelp/internal/node/net/nft"
)

const (
	deviceName = "vxlan0"
	// overhead is the size of the outer IP, UDP and VXLAN headers, and the inner Ethernet one.
	overhead = 50
	// sourcePorts is few, since each costs the agent a flow for each peer, and
	// more than one, so that a peer can spread the load.
	sourcePorts = 4
	// firstSourcePort is above the ephemeral ports.
	firstSourcePort = 61000
)

// ClaimAddress gives the node its host's address, which the kubelet accepts as
// its InternalIP only if a link has it.
func ClaimAddress(a netip.Addr) error {
	lo, err := netlink.LinkByName("lo")
	if err == nil {
		err = netlink.AddrReplace(lo, &netlink.Addr{IPNet: netipx.AddrIPNet(a)})
	}
	if err != nil {
		return fmt.Errorf("give the node the address %s: %w", a, err)
	}
	return nil
}

// addDevice keeps the device that an earlier process made, and its traffic.
func addDevice(f *mixed.Node) error {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU = deviceName, f.MTU-overhead
	err := netlink.LinkAdd(&netlink.Vxlan{
		LinkAttrs: attrs, VxlanId: f.VNI, Port: int(f.VXLANPort), PortLow: firstSourcePort, PortHigh: firstSourcePort + sourcePorts,
	})
	if errors.Is(err, unix.EOPNOTSUPP) {
		return errors.New("the kernel has no VXLAN devices; ask an admin to run: modprobe vxlan")
	} else if err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("make the VXLAN device: %w", err)
	}
	if err := finishPackets(deviceName); err != nil {
		return fmt.Errorf("turn off the VXLAN device's checksum offload: %w", err)
	}
	return nil
}

// finishPackets makes the kernel segment and checksum what enters the link. It
// would leave both to a network card, and the agent's socket would get large
// packets with wrong checksums inside.
func finishPackets(link string) error {
	tool, err := ethtool.NewEthtool()
	if err != nil {
		return err
	}
	defer tool.Close()
	return tool.Change(link, map[string]bool{"tx-checksum-ip-generic": false})
}

// setPeers gives the device self's addresses, and for each peer what flanneld
// does: a route to its slice, a neighbour for that route, and its host's address
// for that neighbour. It removes the rest.
func setPeers(self mixedapi.Peer, peers []mixedapi.Peer) error {
	link, err := netlink.LinkByName(deviceName)
	if err != nil {
		return err
	}
	if err := setSelf(link, self); err != nil {
		return fmt.Errorf("set up the VXLAN device: %w", err)
	}
	index := link.Attrs().Index
	wanted := map[string]bool{}
	entry := func(n netlink.Neigh) string { return n.IP.String() + " " + n.HardwareAddr.String() }
	var errs []error
	for _, p := range peers {
		via := p.Slice.Addr().AsSlice()
		neighbour := netlink.Neigh{LinkIndex: index, State: netlink.NUD_PERMANENT, IP: via, HardwareAddr: p.MAC[:]}
		host := neighbour
		host.Family, host.Flags, host.IP = unix.AF_BRIDGE, netlink.NTF_SELF, p.Host.AsSlice()
		route := netlink.Route{LinkIndex: index, Dst: netipx.PrefixIPNet(p.Slice), Gw: via, Flags: unix.RTNH_F_ONLINK}
		wanted[entry(neighbour)], wanted[entry(host)], wanted[route.Dst.String()] = true, true, true
		if err := errors.Join(netlink.NeighSet(&neighbour), netlink.NeighSet(&host), netlink.RouteReplace(&route)); err != nil {
			errs = append(errs, fmt.Errorf("route %s to %s: %w", p.Slice, p.Host, err))
		}
	}

	routes, err := netlink.RouteList(link, unix.AF_INET)
	errs = append(errs, err)
	for _, r := range routes {
		if !wanted[r.Dst.String()] {
			errs = append(errs, netlink.RouteDel(&r))
		}
	}
	for _, family := range []int{unix.AF_INET, unix.AF_BRIDGE} {
		entries, err := netlink.NeighList(index, family)
		errs = append(errs, err)
		for _, n := range entries {
			if n.State&netlink.NUD_PERMANENT != 0 && !wanted[entry(n)] {
				errs = append(errs, netlink.NeighDel(&n))
			}
		}
	}
	return errors.Join(errs...)
}

func setSelf(link netlink.Link, self mixedapi.Peer) error {
	// Setting it, even to what it is, makes the kernel forget the neighbours.
	if mac := net.HardwareAddr(self.MAC[:]); link.Attrs().HardwareAddr.String() != mac.String() {
		if err := netlink.LinkSetHardwareAddr(link, mac); err != nil {
			return err
		}
	}
	own := netipx.AddrIPNet(self.Slice.Addr())
	held, err := netlink.AddrList(link, unix.AF_INET)
	for _, a := range held {
		if !a.IP.Equal(own.IP) {
			err = errors.Join(err, netlink.AddrDel(link, &a))
		}
	}
	return errors.Join(err, netlink.AddrReplace(link, &netlink.Addr{IPNet: own}), netlink.LinkSetUp(link))
}

// guard makes up for VXLAN having no authentication: whoever reaches the host's
// port can speak to the node's pods as another pod, but no further.
func guard(ctx context.Context, f *mixed.Node, slice netip.Prefix) error {
	const table = "inet kelp-flannel"
	s := new(nft.Script)
	s.Add("add table %s", table)
	s.Add("flush table %s", table)
	chain := func(name, kind, priority string, rules ...string) {
		s.Add("add chain %s %s { type %s hook %[2]s priority %[4]s; }", table, name, kind, priority)
		for _, rule := range rules {
			s.Add("add rule %s %s %s", table, name, rule)
		}
	}
	chain("prerouting", "filter", "raw",
		fmt.Sprintf("iifname != %q accept", deviceName),
		fmt.Sprintf("ip saddr %s ip saddr != %s ip daddr %[2]s accept", f.Pods, slice),
		"drop")
	// A pod of this node could otherwise wrap a packet with another's address.
	chain("input", "filter", "filter", fmt.Sprintf(`udp dport %d iifname != "eth0" drop`, f.VXLANPort))
	// Beyond the node, this address is the host's again.
	chain("postrouting", "nat", "srcnat", fmt.Sprintf(`oifname "eth0" ip saddr %s masquerade`, f.Address))
	return s.Run(ctx)
}
