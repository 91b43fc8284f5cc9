package addrs

import (
	"net/netip"
	"testing"
)

func TestBalancerAddresses(t *testing.T) {
	for _, c := range []struct{ services, first, last string }{
		{"10.96.0.0/16", "10.96.255.254", "10.96.0.11"},
		{"172.16.0.0/12", "172.31.255.254", "172.16.0.11"},
		{"192.168.7.32/27", "192.168.7.62", "192.168.7.43"},
		{"fd00:1::/112", "fd00:1::fffe", "fd00:1::b"},
	} {
		f := Family{Services: netip.MustParsePrefix(c.services)}
		p, first, last := Plan{IPv6: f, DualStack: true}, f.Balancer(0), f.Balancer(f.Balancers()-1)
		if first.String() != c.first || last.String() != c.last {
			t.Errorf("%s: from %s to %s, want %s to %s", c.services, first, last, c.first, c.last)
		}
		for want := range f.Balancers() {
			if got, ok := p.BalancerRank(f.Balancer(want)); !ok || got != want {
				t.Fatalf("%s has the rank %d, %t; want %d", f.Balancer(want), got, ok, want)
			}
		}
		for _, a := range []netip.Addr{first.Next(), f.DNSService(), f.APIService(), netip.IPv6Loopback(), {}} {
			if _, ok := p.BalancerRank(a); ok {
				t.Errorf("%s: a LoadBalancer can have %s", c.services, a)
			}
		}
	}
}
