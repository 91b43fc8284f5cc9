package cni

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// forgetFlows ends the tracked flows of a pod that is gone. They would keep
// steering a Service's or host port's packets to its address, and let them
// past the policies of the next pod to get it.
func forgetFlows(addrs []netip.Addr) error {
	return DeleteFlows(addrs, func(f *netlink.ConntrackFlow) bool {
		return slices.Contains(addrs, toAddr(f.Forward.SrcIP)) || slices.Contains(addrs, toAddr(f.Reverse.SrcIP))
	})
}

// forgetEarlyFlows ends the UDP flows that reached a host port before it was
// open: they would stay untranslated for as long as the client keeps sending.
func forgetEarlyFlows(a Attachment) error {
	ports := map[uint16]bool{}
	for _, p := range a.HostPorts {
		if p.Protocol == "udp" {
			ports[p.HostPort] = true
		}
	}
	if len(ports) == 0 {
		return nil
	}
	own, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return err
	}
	return DeleteFlows(a.Addrs, func(f *netlink.ConntrackFlow) bool {
		return f.Forward.Protocol == unix.IPPROTO_UDP && ports[f.Forward.DstPort] &&
			slices.ContainsFunc(own, func(a netlink.Addr) bool { return a.IP.Equal(f.Forward.DstIP) })
	})
}

type flowFilter func(*netlink.ConntrackFlow) bool

func (f flowFilter) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool { return f(flow) }

// DeleteFlows deletes the matching flows in the families of addrs.
func DeleteFlows(addrs []netip.Addr, match func(*netlink.ConntrackFlow) bool) error {
	for _, addr := range addrs {
		family := netlink.InetFamily(unix.AF_INET)
		if addr.Is6() {
			family = unix.AF_INET6
		}
		// A flow that ends by itself meanwhile makes the call fail; the next one passes it by.
		var err error
		for range 5 {
			if _, err = netlink.ConntrackDeleteFilters(netlink.ConntrackTable, family, flowFilter(match)); err == nil {
				break
			}
		}
		if err != nil {
			return fmt.Errorf("delete tracked connections: %w", err)
		}
	}
	return nil
}
