package access

import (
	"net/netip"
	"testing"

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/config"
)

func policy(settings config.Network) *Policy {
	p := prefixes("10.244.0.0/16", "10.96.0.0/16", "10.97.0.0/22", "fd44::/56", "fd96::/112", "fd97::/64")
	return New(addrs.Plan{
		IPv4: addrs.Family{Pods: p[0], Services: p[1], Nodes: p[2]},
		IPv6: addrs.Family{Pods: p[3], Services: p[4], Nodes: p[5]},
	}, settings)
}

func expect(t *testing.T, p *Policy, want bool, addresses ...string) {
	t.Helper()
	for _, a := range addresses {
		if _, got := p.Resolve(netip.AddrPortFrom(netip.MustParseAddr(a), 80)); got != want {
			t.Errorf("%s: allowed is %v", a, got)
		}
	}
}

var closed = []string{
	"127.0.0.1", "127.255.0.9", "0.0.0.0", "0.1.2.3", "::", "::1", "::ffff:127.0.0.1", "::ffff:192.0.2.1", "::127.0.0.1",
	"224.0.0.251", "255.255.255.255", "ff02::1", "fe80::1", "2001:db8::1%lo",
	"10.244.3.4", "10.96.0.1", "10.97.0.1", "10.97.0.2", "fd44::9", "fd97::2",
}

func TestDefaults(t *testing.T) {
	p := policy(config.Network{})
	expect(t, p, false, closed...)
	expect(t, p, false, "169.254.0.1", "169.254.255.254", "168.63.129.16", "fd00:ec2::254", "fd00:ec2::23")
	expect(t, p, true, "192.0.2.1", "10.0.0.1", "169.255.0.1", "2001:db8::1", "fd00:ec2::253")
}

func TestNoSettingOpensLoopback(t *testing.T) {
	wide := config.Network{AllowEgress: prefixes("0.0.0.0/0", "::/0", "0.0.0.0/32", "::/128", "::ffff:0:0/104", "10.97.0.2/32")}
	expect(t, policy(wide), false, closed...)
	// Nor does a wide exception open what is denied more narrowly.
	expect(t, policy(wide), false, "169.254.7.7")
}

func TestLongestMatchDecides(t *testing.T) {
	p := policy(config.Network{
		DenyEgress:  prefixes("0.0.0.0/0", "192.0.2.128/25"),
		AllowEgress: prefixes("192.0.2.0/24", "192.0.2.200/32", "169.254.0.0/16"),
	})
	expect(t, p, true, "192.0.2.1", "192.0.2.200", "169.254.7.7", "2001:db8::1")
	expect(t, p, false, "198.51.100.1", "192.0.2.129")
}

func TestHostLoopbackPorts(t *testing.T) {
	p := policy(config.Network{HostLoopbackPorts: []uint16{5432}})
	for dst, want := range map[string]string{"10.97.0.2:5432": "127.0.0.1:5432", "[fd97::2]:5432": "[::1]:5432", "10.97.0.2:5433": "", "127.0.0.1:5432": ""} {
		if got, ok := p.Resolve(netip.MustParseAddrPort(dst)); ok != (want != "") || ok && got.String() != want {
			t.Errorf("%s: got %s, %v; want %q", dst, got, ok, want)
		}
	}
}

func TestApparent(t *testing.T) {
	for _, c := range [][3]string{
		{"192.0.2.1", "10.244.0.2", "192.0.2.1"}, {"2001:db8::1", "fd44::2", "2001:db8::1"},
		{"127.0.0.1", "10.244.0.2", "10.97.0.3"}, {"::1", "fd44::2", "fd97::3"},
		{"10.244.0.9", "10.244.0.2", "10.97.0.3"}, {"10.97.0.10", "10.244.0.2", "10.97.0.3"},
		{"0.0.0.0", "10.244.0.2", "10.97.0.3"}, {"fe80::1%2", "fd44::2", "fd97::3"},
		{"2001:db8::1", "10.244.0.2", "10.97.0.3"}, {"::ffff:127.0.0.1", "fd44::2", "fd97::3"},
	} {
		if got := policy(config.Network{}).Apparent(netip.MustParseAddr(c[0]), netip.MustParseAddr(c[1])); got.String() != c[2] {
			t.Errorf("%s appears to %s as %s, want %s", c[0], c[1], got, c[2])
		}
	}
}
