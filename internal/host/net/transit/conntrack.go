package transit

import (
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"

	"kelp/internal/host/net/refusal"
)

type flowFilter func(refusal.Flow) bool

func (f flowFilter) MatchConntrackFlow(tracked *netlink.ConntrackFlow) bool {
	at := func(ip net.IP, port uint16) netip.AddrPort {
		a, _ := netip.AddrFromSlice(ip)
		return netip.AddrPortFrom(a.Unmap(), port)
	}
	t := tracked.Forward
	flow := refusal.Flow{Src: at(t.SrcIP, t.SrcPort), Dst: at(t.DstIP, t.DstPort)}
	for protocol, number := range protocolNumbers {
		if t.Protocol == number {
			flow.Protocol = protocol
		}
	}
	return f(flow)
}

// EndFlows makes the gateway forget the flows that denied picks. Nothing more
// comes in for them, and the rules refuse the node's next packet. It acts on the
// calling thread's namespace.
func (s Spec) EndFlows(denied func(refusal.Flow) bool) (err error) {
	for _, f := range s.Families() {
		// A flow that ends by itself meanwhile makes the call fail; the next one passes it by.
		for range 5 {
			if _, err = netlink.ConntrackDeleteFilters(netlink.ConntrackTable, netlink.InetFamily(family(f.Gateway())), flowFilter(denied)); err == nil {
				break
			}
		}
		if err != nil {
			return fmt.Errorf("end the connections that are now denied: %w", err)
		}
	}
	return nil
}
