package addrs

import (
	"crypto/rand"
	"fmt"
	"net/netip"
	"slices"
)

// Choose fills in the ranges that wanted lacks, clear of each other and of the
// ranges that the host uses.
func Choose(wanted Plan, host []netip.Prefix) (Plan, error) {
	p := wanted
	taken := slices.Concat(host, p.Ranges())
	site := randomSite()
	for _, r := range []struct {
		prefix     *netip.Prefix
		setting    string
		candidates []netip.Prefix
	}{
		{&p.IPv4.Pods, "network.podCIDR", candidates4("10.244.0.0/16")},
		{&p.IPv4.Services, "network.serviceCIDR", candidates4("10.96.0.0/16")},
		{&p.IPv4.Nodes, "network.nodeCIDR", candidates4("10.97.0.0/22")},
		{&p.IPv6.Pods, "network.ipv6.podCIDR", site.candidates(56)},
		{&p.IPv6.Services, "network.ipv6.serviceCIDR", site.candidates(112)},
		{&p.IPv6.Nodes, "network.ipv6.nodeCIDR", site.candidates(112)},
	} {
		if r.prefix.IsValid() {
			continue
		}
		i := slices.IndexFunc(r.candidates, func(c netip.Prefix) bool { return !slices.ContainsFunc(taken, c.Overlaps) })
		switch {
		case i >= 0:
			*r.prefix = r.candidates[i]
		case r.candidates[0].Addr().Is6():
			// Only a route to all of fd00::/8 gets here, and the site is random.
			own := p.Ranges()
			*r.prefix = r.candidates[slices.IndexFunc(r.candidates, func(c netip.Prefix) bool { return !slices.ContainsFunc(own, c.Overlaps) })]
		default:
			return p, fmt.Errorf("the host has routes to every private address range; set %s to one that pods need not reach", r.setting)
		}
		taken = append(taken, *r.prefix)
	}
	return p, nil
}

// Ranges lists the ranges that are set.
func (p Plan) Ranges() []netip.Prefix {
	all := []netip.Prefix{p.IPv4.Pods, p.IPv4.Services, p.IPv4.Nodes, p.IPv6.Pods, p.IPv6.Services, p.IPv6.Nodes}
	return slices.DeleteFunc(all, func(r netip.Prefix) bool { return !r.IsValid() })
}

// Complete reports whether every range is set, as it is after Choose.
func (p Plan) Complete() bool { return len(p.Ranges()) == 6 }

// spare4 are the IPv4 blocks that are never routed on the Internet, the least
// used parts first.
var spare4 = []string{
	"10.128.0.0/9", "10.0.0.0/9", "172.24.0.0/13", "172.16.0.0/13", "100.64.0.0/10", "198.18.0.0/15", "192.168.0.0/16",
}

// candidates4 lists the usual range and then the others of its size, one for
// each /16 and then the rest.
func candidates4(usual string) []netip.Prefix {
	first := netip.MustParsePrefix(usual)
	list := []netip.Prefix{first}
	for _, step := range slices.Compact([]int{16, first.Bits()}) {
		for _, text := range spare4 {
			block := netip.MustParsePrefix(text)
			for i := range 1 << (step - block.Bits()) {
				list = append(list, netip.PrefixFrom(add(block.Addr(), i<<(24-step), 3), first.Bits()))
			}
		}
	}
	return list
}

// site is a unique local /48, as in RFC 4193.
type site netip.Addr

func randomSite() site {
	b := [16]byte{0xfd}
	_, _ = rand.Read(b[1:6])
	return site(netip.AddrFrom16(b))
}

func (s site) candidates(bits int) []netip.Prefix {
	var list []netip.Prefix
	for i := range 16 {
		list = append(list, netip.PrefixFrom(add(netip.Addr(s), i, 7), bits))
	}
	return list
}
