package policy

import (
	"fmt"
	"net/netip"
	"strings"

	"kelp/internal/contract/nodefs"
	"kelp/internal/node/net/nft"
)

// family is how nft spells one IP version.
type family struct {
	bits             int
	header, addrType string
}

var families = []family{{32, "ip", "ipv4_addr"}, {128, "ip6", "ipv6_addr"}}

func header(a netip.Addr) string {
	if a.Is4() {
		return "ip"
	}
	return "ip6"
}

// peerField is where a packet has the other party's address.
var peerField = map[direction]string{ingress: "saddr", egress: "daddr"}

// renderer writes one ruleset as one table.
type renderer struct {
	nft.Script
	table string
	// sets are the sets that exist. An empty one is left out, with its rules.
	sets map[string]bool
}

// render gives the script that creates the table. It can take many
// transactions, so the hooks come last: no packet sees an unfinished chain or set.
func render(rs ruleset, name string) *nft.Script {
	r := renderer{table: "inet " + name, sets: map[string]bool{}}
	r.Add("create table %s", r.table)
	r.addSets(rs)
	r.addGuards(rs)
	r.addHooks(rs)
	return &r.Script
}

func (r *renderer) addSets(rs ruleset) {
	for _, f := range families {
		for i, ranges := range rs.peers {
			var elements []string
			for _, p := range ranges {
				if p.From().BitLen() == f.bits {
					elements = append(elements, p.From().StringExpanded()+"-"+p.To().StringExpanded())
				}
			}
			r.addSet(setName("peers", f, i), "type "+f.addrType+"; flags interval;", elements)
		}
		for i, ports := range rs.named {
			var elements []string
			for _, p := range ports {
				if p.Addr().BitLen() == f.bits {
					elements = append(elements, fmt.Sprint(p.Addr(), " . ", p.Port()))
				}
			}
			r.addSet(setName("named", f, i), "type "+f.addrType+" . inet_service;", elements)
		}
	}
}

func setName(kind string, f family, i int) string { return fmt.Sprint(kind, "-", f.header, "-", i) }

func (r *renderer) addSet(name, spec string, elements []string) {
	if len(elements) > 0 {
		r.sets[name] = true
		r.Add("add set %s %s { %s }", r.table, name, spec)
		r.AddElements(r.table+" "+name, elements)
	}
}

func (r *renderer) addChain(name, hook string, rules []string) {
	r.Add("add chain %s %s %s", r.table, name, hook)
	for _, rule := range rules {
		r.Add("add rule %s %s %s", r.table, name, rule)
	}
}

func guardChain(g guard) string {
	if g.link == "" {
		return "to-dns"
	}
	return map[direction]string{ingress: "to-", egress: "from-"}[g.direction] + g.link
}

func (r *renderer) addGuards(rs ruleset) {
	done := map[int]bool{}
	dispatch := map[direction][]string{}
	for _, g := range rs.guards {
		var rules []string
		for _, a := range g.addrs {
			// A pod cannot be kept from itself, as when its Service leads back to it.
			rules = append(rules, fmt.Sprint(header(a), " ", peerField[g.direction], " ", a, " accept"))
		}
		for _, p := range g.policies {
			if !done[p] {
				done[p] = true
				r.addChain(fmt.Sprint("policy-", p), "", r.policyRules(rs.policies[p], g.direction))
			}
			rules = append(rules, fmt.Sprint("jump policy-", p))
		}
		r.addChain(guardChain(g), "", append(rules, "drop"))
		if g.link != "" {
			dispatch[g.direction] = append(dispatch[g.direction], fmt.Sprintf("%q : goto %s", g.link, guardChain(g)))
		}
	}
	for d, name := range map[direction]string{ingress: "to-pods", egress: "from-pods"} {
		r.Add("add map %s %s { type ifname : verdict; }", r.table, name)
		r.AddElements(r.table+" "+name, dispatch[d])
	}
}

func (r *renderer) policyRules(rules []rule, d direction) []string {
	var lines []string
	for _, rule := range rules {
		for i, f := range families {
			peers, named := setName("peers", f, rule.peers), setName("named", f, rule.named)
			if rule.peers != none && !r.sets[peers] || rule.named != none && !r.sets[named] ||
				rule.peers == none && rule.named == none && i > 0 {
				continue
			}
			var line strings.Builder
			if rule.peers != none {
				fmt.Fprintf(&line, "%s %s @%s ", f.header, peerField[d], peers)
			}
			switch {
			case rule.named != none:
				fmt.Fprintf(&line, "meta l4proto %d %s daddr . th dport @%s ", rule.protocol, f.header, named)
			case rule.protocol != 0 && rule.first == rule.last:
				fmt.Fprintf(&line, "meta l4proto %d th dport %d ", rule.protocol, rule.first)
			case rule.protocol != 0:
				fmt.Fprintf(&line, "meta l4proto %d th dport %d-%d ", rule.protocol, rule.first, rule.last)
			}
			lines = append(lines, line.String()+"accept")
		}
	}
	return lines
}

// addHooks gives each direction base chains of its own, since accept ends only
// the one that it is in. They come after kube-proxy has chosen a Service's
// endpoint and before it masquerades. What the node itself sends, such as the
// kubelet's probes, passes none of them.
func (r *renderer) addHooks(rs ruleset) {
	const (
		forward = "{ type filter hook forward priority 10; }"
		input   = "{ type filter hook input priority 10; }"
		known   = "ct state established,related accept"
		// Neighbour discovery is to IPv6 what ARP is to IPv4.
		neighbours = "icmpv6 type 135-136 accept"
	)
	r.addChain("forward-egress", forward, []string{known, "iifname vmap @from-pods"})
	r.addChain("forward-ingress", forward, []string{known, "oifname vmap @to-pods"})
	r.addChain("input-egress", input, []string{known, neighbours, "iifname vmap @from-pods"})

	dns := []string{known, `iifname != "` + nodefs.PodLinkPrefix + `*" accept`}
	for _, a := range rs.dns {
		// The address is the node's, so leave to reach "the DNS pod" on any port
		// would otherwise open the kubelet and the API server.
		dns = append(dns, fmt.Sprintf("%s daddr %s th dport != %d drop", header(a), a, dnsPort))
		for _, g := range rs.guards {
			if g.link == "" {
				dns = append(dns, fmt.Sprintf("%s daddr %s goto %s", header(a), a, guardChain(g)))
			}
		}
	}
	r.addChain("input-ingress", input, dns)
}
