package policy

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// packet is the first of a connection.
type packet struct {
	from, to netip.Addr
	protocol corev1.Protocol
	port     uint16
}

// naive judges a packet straight from the API's description, as this node must.
func naive(c *cluster, p packet) bool {
	from, to := owner(c, p.from), owner(c, p.to)
	if to != nil && to.dns && p.port != dnsPort && anyIsolated(c) {
		return false
	}
	return p.from == p.to || naiveSide(c, egress, from, p.to, p) && naiveSide(c, ingress, to, p.from, p)
}

func owner(c *cluster, a netip.Addr) *endpoint {
	for i, e := range c.endpoints {
		if slices.Contains(e.addrs, a) {
			return &c.endpoints[i]
		}
	}
	return nil
}

func selecting(c *cluster, d direction, e *endpoint) (policies []*networkingv1.NetworkPolicy) {
	if e == nil || e.link == "" && (!e.dns || d == egress) {
		return nil
	}
	for _, np := range c.policies {
		if np.Namespace == e.namespace && slices.Contains(np.Spec.PolicyTypes, d) && matches(&np.Spec.PodSelector, e.labels) {
			policies = append(policies, np)
		}
	}
	return policies
}

func anyIsolated(c *cluster) bool {
	return slices.ContainsFunc(c.endpoints, func(e endpoint) bool { return len(selecting(c, ingress, &e))+len(selecting(c, egress, &e)) > 0 })
}

func naiveSide(c *cluster, d direction, subject *endpoint, other netip.Addr, p packet) bool {
	policies := selecting(c, d, subject)
	for _, np := range policies {
		allows := func(peers []networkingv1.NetworkPolicyPeer, ports []networkingv1.NetworkPolicyPort) bool {
			return (len(peers) == 0 || slices.ContainsFunc(peers, func(peer networkingv1.NetworkPolicyPeer) bool { return isPeer(c, np, peer, other) })) &&
				(len(ports) == 0 || slices.ContainsFunc(ports, func(port networkingv1.NetworkPolicyPort) bool { return isPort(c, port, p) }))
		}
		if d == ingress && slices.ContainsFunc(np.Spec.Ingress, func(r networkingv1.NetworkPolicyIngressRule) bool { return allows(r.From, r.Ports) }) ||
			d == egress && slices.ContainsFunc(np.Spec.Egress, func(r networkingv1.NetworkPolicyEgressRule) bool { return allows(r.To, r.Ports) }) {
			return true
		}
	}
	return len(policies) == 0
}

func isPeer(c *cluster, np *networkingv1.NetworkPolicy, peer networkingv1.NetworkPolicyPeer, a netip.Addr) bool {
	if b := peer.IPBlock; b != nil {
		in := func(cidr string) bool { return netip.MustParsePrefix(cidr).Contains(a) }
		return in(b.CIDR) && !slices.ContainsFunc(b.Except, in)
	}
	e := owner(c, a)
	if e == nil || peer.PodSelector != nil && !matches(peer.PodSelector, e.labels) {
		return false
	}
	if peer.NamespaceSelector == nil {
		return e.namespace == np.Namespace
	}
	return matches(peer.NamespaceSelector, c.namespaces[e.namespace])
}

func isPort(c *cluster, port networkingv1.NetworkPolicyPort, p packet) bool {
	switch {
	case *port.Protocol != p.protocol:
		return false
	case port.Port == nil:
		return true
	case port.Port.Type == intstr.String:
		e := owner(c, p.to)
		return e != nil && slices.Contains(e.ports, corev1.ContainerPort{Name: port.Port.StrVal, Protocol: p.protocol, ContainerPort: int32(p.port)})
	case port.EndPort != nil:
		return port.Port.IntVal <= int32(p.port) && int32(p.port) <= *port.EndPort
	}
	return port.Port.IntVal == int32(p.port)
}

func matches(s *metav1.LabelSelector, set labels.Set) bool {
	for key, want := range s.MatchLabels {
		if set[key] != want {
			return false
		}
	}
	for _, e := range s.MatchExpressions {
		value, has := set[e.Key]
		in := has && slices.Contains(e.Values, value)
		if !map[metav1.LabelSelectorOperator]bool{"In": in, "NotIn": !in, "Exists": has, "DoesNotExist": !has}[e.Operator] {
			return false
		}
	}
	return true
}

// The generator draws from few values, so that parts often meet.
var (
	someNamespaces = []string{"a", "b", metav1.NamespaceSystem}
	someProtocols  = []corev1.Protocol{corev1.ProtocolTCP, corev1.ProtocolUDP, corev1.ProtocolSCTP}
	somePorts      = []uint16{52, dnsPort, 54, 65535}
	somePortNames  = []string{"web", "dns", "dns-tcp"}
	someKeys       = []string{"k8s-app", "tier"}
	someValues     = []string{"kube-dns", "x"}
)

type generator struct {
	*rand.Rand
	// addrs are those around which it draws ipBlocks.
	addrs []netip.Addr
}

func pick[T any](g generator, from []T) T { return from[g.IntN(len(from))] }

func upTo[T any](g generator, most int, draw func() T) (list []T) {
	for range g.IntN(most + 1) {
		list = append(list, draw())
	}
	return list
}

// cluster gives the endpoints labels and ports, and adds policies.
func (g generator) cluster(endpoints []endpoint) *cluster {
	c := &cluster{namespaces: map[string]labels.Set{}, endpoints: slices.Clone(endpoints)}
	for _, name := range someNamespaces {
		c.namespaces[name] = g.labels()
	}
	for i := range c.endpoints {
		if e := &c.endpoints[i]; !e.dns {
			e.namespace, e.labels = pick(g, someNamespaces), g.labels()
			e.ports = upTo(g, 4, func() corev1.ContainerPort {
				return corev1.ContainerPort{Name: pick(g, somePortNames), Protocol: pick(g, someProtocols), ContainerPort: int32(pick(g, somePorts))}
			})
		}
	}
	c.policies = upTo(g, 10, g.policy)
	return c
}

func (g generator) labels() labels.Set {
	set := labels.Set{}
	for range g.IntN(3) {
		set[pick(g, someKeys)] = pick(g, someValues)
	}
	return set
}

func (g generator) selector() *metav1.LabelSelector {
	switch g.IntN(5) {
	case 0:
		return &metav1.LabelSelector{MatchLabels: g.labels()}
	case 1:
		operator := pick(g, []metav1.LabelSelectorOperator{"In", "NotIn"})
		return &metav1.LabelSelector{MatchExpressions: []metav1.LabelSelectorRequirement{{Key: pick(g, someKeys), Operator: operator, Values: []string{pick(g, someValues)}}}}
	case 2:
		operator := pick(g, []metav1.LabelSelectorOperator{"Exists", "DoesNotExist"})
		return &metav1.LabelSelector{MatchExpressions: []metav1.LabelSelectorRequirement{{Key: pick(g, someKeys), Operator: operator}}}
	}
	return &metav1.LabelSelector{}
}

func (g generator) policy() *networkingv1.NetworkPolicy {
	return &networkingv1.NetworkPolicy{
		ObjectMeta: metav1.ObjectMeta{Namespace: pick(g, someNamespaces), Name: fmt.Sprint("p", g.Uint32())},
		Spec: networkingv1.NetworkPolicySpec{
			PodSelector: *g.selector(),
			PolicyTypes: pick(g, [][]direction{{ingress}, {egress}, {ingress, egress}}),
			Ingress: upTo(g, 3, func() networkingv1.NetworkPolicyIngressRule {
				return networkingv1.NetworkPolicyIngressRule{From: upTo(g, 3, g.peer), Ports: upTo(g, 3, g.port)}
			}),
			Egress: upTo(g, 3, func() networkingv1.NetworkPolicyEgressRule {
				return networkingv1.NetworkPolicyEgressRule{To: upTo(g, 3, g.peer), Ports: upTo(g, 3, g.port)}
			}),
		},
	}
}

func (g generator) peer() networkingv1.NetworkPolicyPeer {
	switch g.IntN(4) {
	case 0:
		return networkingv1.NetworkPolicyPeer{PodSelector: g.selector()}
	case 1:
		return networkingv1.NetworkPolicyPeer{NamespaceSelector: g.selector()}
	case 2:
		return networkingv1.NetworkPolicyPeer{PodSelector: g.selector(), NamespaceSelector: g.selector()}
	}
	cidr := func(hostBits ...int) string {
		a := pick(g, g.addrs)
		return netip.PrefixFrom(a, max(0, a.BitLen()-pick(g, hostBits))).String()
	}
	return networkingv1.NetworkPolicyPeer{IPBlock: &networkingv1.IPBlock{
		CIDR:   cidr(0, 2, 16, 128),
		Except: upTo(g, 3, func() string { return cidr(0, 1, 8) }),
	}}
}

func (g generator) port() networkingv1.NetworkPolicyPort {
	p := networkingv1.NetworkPolicyPort{Protocol: new(pick(g, someProtocols))}
	a, b := int32(pick(g, somePorts)), int32(pick(g, somePorts))
	switch g.IntN(4) {
	case 0:
		p.Port = new(intstr.FromInt32(a))
	case 1:
		p.Port, p.EndPort = new(intstr.FromInt32(min(a, b))), new(max(a, b))
	case 2:
		p.Port = new(intstr.FromString(pick(g, somePortNames)))
	}
	return p
}

// packets lists every packet from one of the sources to an address of its family.
func packets(sources, destinations []netip.Addr) (all []packet) {
	for _, from := range sources {
		for _, to := range destinations {
			for _, protocol := range someProtocols {
				for _, port := range somePorts {
					if from.Is4() == to.Is4() {
						all = append(all, packet{from, to, protocol, port})
					}
				}
			}
		}
	}
	return all
}
