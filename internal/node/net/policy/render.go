package policy

import (
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"kelp/internal/contract/nodefs"
)

// table is a ruleset as nftables' chains and sets. Each is named for what it means,
// so the tables of two similar rulesets differ in little.
type table struct {
	chains map[string]chain
	sets   map[string]set
}

type chain struct {
	// hook is set for a chain at which packets begin.
	hook  *nftables.ChainHook
	rules []terms
	// digested is set if the name has a digest of the rules, which then never change.
	digested bool
}

type set struct {
	// kind has all but the name and the table.
	kind nftables.Set
	// entries are by their first key. Each is one element, or the two ends of a range.
	entries map[string][]nftables.SetElement
}

func (s set) add(entry ...nftables.SetElement) { s.entries[string(entry[0].Key)] = entry }

// digest is a name for values, of a length at which no two are alike.
func digest(values ...any) string {
	sum := sha256.Sum256(fmt.Appendln(nil, values...))
	return fmt.Sprintf("%x", sum[:12])
}

const dnsChain = "to-dns"

// sides are how the names of a direction's guards begin.
var sides = map[direction]string{ingress: "to-", egress: "from-"}

type renderer struct {
	table
	ruleset
	// policyChains are the names of the policies that have been rendered, by index.
	policyChains map[int]string
}

func render(rs ruleset) table {
	r := renderer{table{map[string]chain{dnsChain: {}}, map[string]set{}}, rs, map[int]string{}}
	for _, side := range sides {
		r.addSet(side+"pods", nftables.Set{KeyType: nftables.TypeIFName, KeyByteOrder: binaryutil.NativeEndian, IsMap: true, DataType: nftables.TypeVerdict})
	}
	for _, g := range rs.guards {
		r.addGuard(g)
	}
	r.addHooks()
	return r.table
}

// addSet returns false if the set is there already.
func (r *renderer) addSet(name string, kind nftables.Set) (s set, isNew bool) {
	if _, ok := r.sets[name]; ok {
		return s, false
	}
	r.sets[name] = set{kind, map[string][]nftables.SetElement{}}
	return r.sets[name], true
}

// addGuard gives a guard a chain of a fixed name, which is short enough to be
// replaced in one transaction, and leads to another with what it allows.
func (r *renderer) addGuard(g guard) {
	var (
		rules    []terms
		policies []string
	)
	for _, a := range g.addrs {
		// A pod cannot be kept from itself, as when its Service leads back to it.
		rules = append(rules, join(familyOf(a).load(g.direction), equal(a.AsSlice()...), accept))
	}
	for _, p := range g.policies {
		policies = append(policies, r.addPolicy(p, g.direction))
		rules = append(rules, jump(policies[len(policies)-1]))
	}
	allowed, name := "allow-"+digest(g.direction, g.addrs, policies), dnsChain
	if g.link != "" {
		name = sides[g.direction] + g.link
		r.sets[sides[g.direction]+"pods"].add(nftables.SetElement{Key: linkName(g.link), VerdictData: &expr.Verdict{Kind: expr.VerdictGoto, Chain: name}})
	}
	r.chains[allowed], r.chains[name] = chain{rules: rules, digested: true}, chain{rules: []terms{jump(allowed), drop}}
}

func (r *renderer) addPolicy(index int, d direction) string {
	if name, ok := r.policyChains[index]; ok {
		return name
	}
	var rules []terms
	meaning := []any{d}
	for _, rule := range r.policies[index] {
		var peersID, namedID string
		if rule.peers != none {
			peersID = r.peers[rule.peers].id
		}
		if rule.named != none {
			namedID = r.named[rule.named].id
		}
		meaning = append(meaning, peersID, namedID, rule.protocol, rule.first, rule.last)
		rules = append(rules, r.renderRule(rule, d)...)
	}
	name := "policy-" + digest(meaning...)
	r.chains[name], r.policyChains[index] = chain{rules: rules, digested: true}, name
	return name
}

func (r *renderer) renderRule(rule rule, d direction) (rules []terms) {
	if rule.peers == none && rule.named == none {
		return []terms{join(ports(rule), accept)}
	}
	for _, f := range families {
		port := ports(rule)
		if rule.named != none {
			port = join(protocol(rule.protocol), f.loadDestination(), lookUp(r.addNamed(r.named[rule.named], f)))
		}
		if rule.peers == none {
			rules = append(rules, join(port, accept))
			continue
		}
		for _, name := range r.addPeers(r.peers[rule.peers], f) {
			rules = append(rules, join(f.load(d), lookUp(name), port, accept))
		}
	}
	return rules
}

// addPeers returns the names of the sets. Pods come and go, and so have a hash set,
// even while there are none. A set of ranges never changes.
func (r *renderer) addPeers(p peerSet, f family) (names []string) {
	if p.selects && r.hasFamily(f) {
		names = append(names, "pods-"+f.name+"-"+p.id)
		if s, isNew := r.addSet(names[0], nftables.Set{KeyType: f.addrType}); isNew {
			for _, a := range p.addrs {
				if f.has(a) {
					s.add(nftables.SetElement{Key: a.AsSlice()})
				}
			}
		}
	}
	var ranges []netipx.IPRange
	for _, block := range p.blocks {
		if f.has(block.From()) {
			ranges = append(ranges, block)
		}
	}
	if len(ranges) == 0 {
		return names
	}
	name := "blocks-" + f.name + "-" + p.id
	if s, isNew := r.addSet(name, nftables.Set{KeyType: f.addrType, Interval: true}); isNew {
		for _, block := range ranges {
			// The end is not part of the range. The last address has none.
			entry := []nftables.SetElement{{Key: block.From().AsSlice()}}
			if end := block.To().Next(); end.IsValid() {
				entry = append(entry, nftables.SetElement{Key: end.AsSlice(), IntervalEnd: true})
			}
			s.add(entry...)
		}
	}
	return append(names, name)
}

// hasFamily reports whether pods have addresses of f, as the DNS server then does.
func (r *renderer) hasFamily(f family) bool { return slices.ContainsFunc(r.dns, f.has) }

func (r *renderer) addNamed(n namedPort, f family) string {
	name := "named-" + f.name + "-" + n.id
	if s, isNew := r.addSet(name, nftables.Set{KeyType: nftables.MustConcatSetType(f.addrType, nftables.TypeInetService)}); isNew {
		for _, p := range n.ports {
			if f.has(p.Addr()) {
				s.add(nftables.SetElement{Key: append(p.Addr().AsSlice(), byte(p.Port()>>8), byte(p.Port()), 0, 0)})
			}
		}
	}
	return name
}

// addHooks gives each direction base chains of its own, since accept ends only
// the one that it is in. They come after kube-proxy has chosen a Service's
// endpoint and before it masquerades. What the node itself sends, such as the
// kubelet's probes, passes none of them.
func (r *renderer) addHooks() {
	known := join(established, accept)
	// Neighbour discovery is to IPv6 what ARP is to IPv4.
	neighbours := join(familyOf(netip.IPv6Unspecified()).match(), protocol(unix.IPPROTO_ICMPV6), transport(1, 0, 1), between([]byte{135}, []byte{136}), accept)
	fromPods, toPods := dispatch(expr.MetaKeyIIFNAME, sides[egress]+"pods"), dispatch(expr.MetaKeyOIFNAME, sides[ingress]+"pods")
	r.chains["forward-egress"] = chain{hook: nftables.ChainHookForward, rules: []terms{known, fromPods}}
	r.chains["forward-ingress"] = chain{hook: nftables.ChainHookForward, rules: []terms{known, toPods}}
	r.chains["input-egress"] = chain{hook: nftables.ChainHookInput, rules: []terms{known, neighbours, fromPods}}

	dns := []terms{known, join(meta(expr.MetaKeyIIFNAME), unequal([]byte(nodefs.PodLinkPrefix)...), accept)}
	for _, a := range r.dns {
		// The address is the node's, so leave to reach "the DNS pod" on any port
		// would otherwise open the kubelet and the API server.
		toServer := join(familyOf(a).load(egress), equal(a.AsSlice()...))
		dns = append(dns, join(toServer, destinationPort(1), unequal(0, dnsPort), drop), join(toServer, jump(dnsChain)))
	}
	r.chains["input-ingress"] = chain{hook: nftables.ChainHookInput, rules: dns}
}
