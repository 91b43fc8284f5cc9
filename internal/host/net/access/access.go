// Package access decides what the cluster may reach outside itself, and at which
// of the host's addresses. Every network driver enforces the same rules.
package access

import (
	"cmp"
	"net/netip"
	"slices"
	"sync/atomic"

	"go4.org/netipx"

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/config"
)

// Rule allows or denies a range.
type Rule struct {
	Range netip.Prefix
	Allow bool
	// Fixed is set if no setting changes the rule.
	Fixed bool
}

// never are the spellings of the host's own loopback (CVE-2020-8558), and
// addresses that name no single peer. No setting opens them.
var never = prefixes("0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/4", "255.255.255.255/32",
	"::/96", "::ffff:0:0/96", "fe80::/10", "ff00::/8")

// byDefault are where clouds serve a machine's credentials.
var byDefault = prefixes("169.254.0.0/16", "100.100.100.200/32", "168.63.129.16/32",
	"fd00:ec2::254/128", "fd00:ec2::23/128", "fd20:ce::254/128", "fd00:c1::a9fe:a9fe/128", "fd00:a9fe:a9fe::1/128", "fd00:42::42/128")

func prefixes(ranges ...string) []netip.Prefix {
	var parsed []netip.Prefix
	for _, r := range ranges {
		parsed = append(parsed, netip.MustParsePrefix(r))
	}
	return parsed
}

// Ordinary reports whether a is outside all that is denied in any cluster or by
// default.
func Ordinary(a netip.Addr) bool {
	covers := func(r netip.Prefix) bool { return r.Contains(a) }
	return a.IsValid() && a.Zone() == "" && !slices.ContainsFunc(never, covers) && !slices.ContainsFunc(byDefault, covers)
}

// Policy is the rules of one cluster. It is safe for concurrent use.
type Policy struct {
	// Claimed is an address of the host that the node has too, if there is one.
	Claimed netip.Addr

	addresses addrs.Plan
	current   atomic.Pointer[ruleset]
}

// ruleset is what one revision of the settings comes to.
type ruleset struct {
	hostPorts []uint16
	rules     []Rule
	singles   []netip.Addr
}

// New derives the policy from the cluster's addresses and the user's settings.
func New(addresses addrs.Plan, settings config.Network) *Policy {
	p := &Policy{addresses: addresses}
	p.Update(settings)
	return p
}

// Update replaces the user's settings.
func (p *Policy) Update(settings config.Network) {
	rules := func(allow bool, ranges ...netip.Prefix) (list []Rule) {
		for _, r := range ranges {
			list = append(list, Rule{Range: r, Allow: allow})
		}
		return list
	}
	// The sort is stable, so the user's rule wins over a default of its length.
	open := slices.Concat(rules(false, settings.DenyEgress...), rules(true, settings.AllowEgress...), rules(false, byDefault...))
	slices.SortStableFunc(open, func(a, b Rule) int { return cmp.Compare(b.Range.Bits(), a.Range.Bits()) })
	v4, v6 := p.addresses.IPv4, p.addresses.IPv6
	fixed := slices.Concat(rules(false, never...), rules(false, v4.Pods, v4.Services, v4.Nodes, v6.Pods, v6.Services, v6.Nodes))
	for i := range fixed {
		fixed[i].Fixed = true
	}
	set := &ruleset{hostPorts: settings.HostLoopbackPorts, rules: slices.Concat(fixed, open)}
	for _, r := range settings.AllowEgress {
		if r.IsSingleIP() {
			set.singles = append(set.singles, r.Addr())
		}
	}
	p.current.Store(set)
}

// Rules lists the rules in order. The first that matches decides, and what
// none matches is allowed.
func (p *Policy) Rules() []Rule { return p.current.Load().rules }

// Denied returns the addresses that the rules which are not Fixed deny.
func (p *Policy) Denied() (*netipx.IPSet, error) {
	var denied netipx.IPSetBuilder
	for _, r := range slices.Backward(p.Rules()) {
		if r.Allow {
			denied.RemovePrefix(r.Range)
		} else if !r.Fixed {
			denied.AddPrefix(r.Range)
		}
	}
	return denied.IPSet()
}

// HostPorts are the ports that are allowed on the host's loopback, and at its
// other addresses.
func (p *Policy) HostPorts() []uint16 { return p.current.Load().hostPorts }

// OpenAddresses are allowed with all their ports even if they are the host's
// own. Each of those counts as a denied range of one address, so a wider
// exception does not open it.
func (p *Policy) OpenAddresses() []netip.Addr { return p.current.Load().singles }

// Family returns the cluster's ranges for a's IP version.
func (p *Policy) Family(a netip.Addr) addrs.Family {
	if a.Is4() {
		return p.addresses.IPv4
	}
	return p.addresses.IPv6
}

// Inside reports whether a can be the address of a pod, a Service or a node.
func (p *Policy) Inside(a netip.Addr) bool {
	f := p.Family(a)
	return f.Contains(a) && a != f.Gateway() && a != f.Host() && a != f.Client() && a != f.OtherUser()
}

// Allows reports whether the cluster may send to the outside address a.
func (p *Policy) Allows(a netip.Addr) bool { return p.Match(a).Allow }

// Match returns the rule that decides about a.
func (p *Policy) Match(a netip.Addr) Rule {
	if !a.IsValid() || a.Zone() != "" {
		return Rule{Fixed: true}
	}
	for _, r := range p.Rules() {
		if r.Range.Contains(a) {
			return r
		}
	}
	return Rule{Allow: true}
}

// Resolve returns what the host dials for a pod that dialled dst. It goes by the
// ranges, and does not know which addresses are the host's own.
func (p *Policy) Resolve(dst netip.AddrPort) (_ netip.AddrPort, allowed bool) {
	if dst.Addr() != p.Family(dst.Addr()).Host() {
		return dst, dst.Port() != 0 && p.Allows(dst.Addr())
	}
	return netip.AddrPortFrom(Loopback(dst.Addr()), dst.Port()), slices.Contains(p.HostPorts(), dst.Port())
}

// Loopback is the loopback address of a's IP version.
func Loopback(a netip.Addr) netip.Addr {
	if a.Is4() {
		return netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	return netip.IPv6Loopback()
}

// Apparent is the source that target sees for a client of a published port: the
// client's own address, unless that would pass for a local one there
// (CVE-2021-20199) or is of the other IP version.
func (p *Policy) Apparent(client, target netip.Addr) netip.Addr {
	f := p.Family(target)
	if client.Is4() != target.Is4() || !client.IsGlobalUnicast() || client.Is4In6() || f.Contains(client) || client == p.Claimed {
		return f.Client()
	}
	return client
}
