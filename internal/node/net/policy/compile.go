package policy

import (
	"cmp"
	"encoding/json"
	"net/netip"
	"slices"

	"go4.org/netipx"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"

	"kelp/internal/node/net/kubeaddr"
)

type direction = networkingv1.PolicyType

const (
	ingress = networkingv1.PolicyTypeIngress
	egress  = networkingv1.PolicyTypeEgress
)

// ruleset is what this node enforces. It holds addresses, numbers and digests only, so
// no text of a user can reach the kernel. Its parts refer to each other by index.
type ruleset struct {
	guards []guard
	// policies holds the rules of one direction of each policy in use.
	policies [][]rule
	peers    []peerSet
	named    []namedPort
	dns      []netip.Addr
}

// peerSet is whom a rule's peers match. Its ID stays while pods come and go.
type peerSet struct {
	id     string
	blocks []netipx.IPRange
	// selects is set if there are selectors, and addrs are of the pods that they match.
	selects bool
	addrs   []netip.Addr
}

// namedPort holds, for a port's name, the pods that have it and their numbers.
type namedPort struct {
	id    string
	ports []netip.AddrPort
}

// guard isolates one endpoint in one direction: only what one of its policies
// allows may pass.
type guard struct {
	direction direction
	// link is empty for the DNS server.
	link     string
	addrs    []netip.Addr
	policies []int
}

// rule allows the connections that match all of its parts.
type rule struct {
	// peers and named are indexes, or none.
	peers, named int
	// protocol is 0 for every protocol and port.
	protocol    uint8
	first, last uint16
}

const none = -1

var protocolNumbers = map[corev1.Protocol]uint8{"": 6, corev1.ProtocolTCP: 6, corev1.ProtocolUDP: 17, corev1.ProtocolSCTP: 132}

type compiler struct {
	*cluster
	ruleset
	// These find a part that exists already.
	peersIndex map[string]int
	namedIndex map[string]int
}

// compile gives equal rulesets for equal clusters whose policies and local
// pods are in the same order. What it cannot read, it does not allow.
func compile(in *cluster) ruleset {
	c := compiler{cluster: in, peersIndex: map[string]int{}, namedIndex: map[string]int{}}
	byNamespace := map[string][]*networkingv1.NetworkPolicy{}
	// A selector that cannot be read is nil.
	selectors := map[*networkingv1.NetworkPolicy]labels.Selector{}
	for _, p := range in.policies {
		if pods, err := metav1.LabelSelectorAsSelector(&p.Spec.PodSelector); err == nil {
			selectors[p] = pods
		}
		byNamespace[p.Namespace] = append(byNamespace[p.Namespace], p)
	}
	for _, d := range []direction{egress, ingress} {
		compiled := map[*networkingv1.NetworkPolicy]int{}
		for _, e := range in.endpoints {
			// The DNS server's own queries are the node's, and so cannot be told apart.
			if e.link == "" && (!e.dns || d == egress) {
				continue
			}
			g, isolated := guard{direction: d, link: e.link, addrs: e.addrs}, false
			for _, p := range byNamespace[e.namespace] {
				if !slices.Contains(p.Spec.PolicyTypes, d) {
					continue
				}
				if pods := selectors[p]; pods == nil || e.unknown && !pods.Empty() {
					isolated = true
				} else if pods.Matches(e.labels) {
					if _, ok := compiled[p]; !ok {
						compiled[p] = c.addPolicy(p, d)
					}
					isolated, g.policies = true, append(g.policies, compiled[p])
				}
			}
			if isolated {
				c.guards = append(c.guards, g)
			}
		}
	}
	if len(c.guards) == 0 {
		return ruleset{}
	}
	for _, e := range in.endpoints {
		if e.dns {
			c.dns = e.addrs
		}
	}
	return c.ruleset
}

func (c *compiler) addPolicy(p *networkingv1.NetworkPolicy, d direction) int {
	var rules []rule
	if d == ingress {
		for _, r := range p.Spec.Ingress {
			rules = append(rules, c.rules(p.Namespace, r.From, r.Ports)...)
		}
	} else {
		for _, r := range p.Spec.Egress {
			rules = append(rules, c.rules(p.Namespace, r.To, r.Ports)...)
		}
	}
	c.ruleset.policies = append(c.ruleset.policies, rules)
	return len(c.ruleset.policies) - 1
}

func (c *compiler) rules(namespace string, peers []networkingv1.NetworkPolicyPeer, ports []networkingv1.NetworkPolicyPort) []rule {
	base := rule{peers: none, named: none}
	if len(peers) > 0 {
		id := peersID(namespace, peers)
		base.peers = intern(&c.peers, c.peersIndex, id, func() peerSet { return c.resolvePeers(id, namespace, peers) })
	}
	if len(ports) == 0 {
		return []rule{base}
	}
	var rules []rule
	for _, p := range ports {
		r := base
		r.protocol, r.last = protocolNumbers[*cmp.Or(p.Protocol, new(corev1.ProtocolTCP))], 65535
		switch {
		case r.protocol == 0:
			continue
		case p.Port == nil:
		case p.Port.Type == intstr.String:
			id := digest(r.protocol, p.Port.StrVal)
			r.named = intern(&c.named, c.namedIndex, id, func() namedPort { return namedPort{id, c.resolvePort(p.Port.StrVal, r.protocol)} })
		default:
			r.first, r.last = uint16(p.Port.IntVal), uint16(*cmp.Or(p.EndPort, &p.Port.IntVal))
		}
		rules = append(rules, r)
	}
	return rules
}

func intern[T any](list *[]T, index map[string]int, key string, build func() T) int {
	i, ok := index[key]
	if !ok {
		i, *list = len(*list), append(*list, build())
		index[key] = i
	}
	return i
}

// peersID is the same for rules that name the same peers.
func peersID(namespace string, peers []networkingv1.NetworkPolicyPeer) string {
	if !slices.ContainsFunc(peers, func(p networkingv1.NetworkPolicyPeer) bool { return p.PodSelector != nil && p.NamespaceSelector == nil }) {
		namespace = ""
	}
	text, _ := json.Marshal(peers) // They hold nothing but strings.
	return digest(namespace, string(text))
}

func (c *compiler) resolvePeers(id, namespace string, peers []networkingv1.NetworkPolicyPeer) peerSet {
	found := peerSet{id: id}
	var blocks netipx.IPSetBuilder
	for _, peer := range peers {
		if peer.IPBlock != nil {
			blocks.AddSet(resolveBlock(peer.IPBlock))
			continue
		}
		if peer.PodSelector == nil && peer.NamespaceSelector == nil {
			continue // A kind of peer that is newer than this code.
		}
		found.selects = true
		pods, namespaces := selector(cmp.Or(peer.PodSelector, &metav1.LabelSelector{})), selector(peer.NamespaceSelector)
		for _, e := range c.endpoints {
			inScope := e.namespace == namespace
			if peer.NamespaceSelector != nil {
				set, known := c.namespaces[e.namespace]
				inScope = known && namespaces.Matches(set)
			}
			if inScope && pods.Matches(e.labels) && (!e.unknown || pods.Empty()) {
				found.addrs = append(found.addrs, e.addrs...)
			}
		}
	}
	slices.SortFunc(found.addrs, netip.Addr.Compare)
	set, _ := blocks.IPSet() // It fails only for the invalid addresses that it left out.
	found.addrs, found.blocks = slices.Compact(found.addrs), set.Ranges()
	return found
}

func selector(s *metav1.LabelSelector) labels.Selector {
	parsed, err := metav1.LabelSelectorAsSelector(s)
	if err != nil {
		return labels.Nothing()
	}
	return parsed
}

func resolveBlock(block *networkingv1.IPBlock) *netipx.IPSet {
	var b netipx.IPSetBuilder
	b.AddPrefix(kubeaddr.ParseCIDR(block.CIDR))
	for _, except := range block.Except {
		b.RemovePrefix(kubeaddr.ParseCIDR(except))
	}
	set, err := b.IPSet()
	if err != nil {
		return nil
	}
	return set
}

// resolvePort serves both directions, since a name always means a port of the
// connection's destination.
func (c *compiler) resolvePort(name string, protocol uint8) []netip.AddrPort {
	var found []netip.AddrPort
	for _, e := range c.endpoints {
		for _, p := range e.ports {
			if p.Name == name && protocolNumbers[p.Protocol] == protocol {
				for _, a := range e.addrs {
					found = append(found, netip.AddrPortFrom(a, uint16(p.ContainerPort)))
				}
			}
		}
	}
	slices.SortFunc(found, netip.AddrPort.Compare)
	return slices.Compact(found)
}
