package policy

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"slices"
	"testing"

	"go4.org/netipx"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"kelp/internal/contract/member"
	"kelp/internal/contract/nodefs"
	"kelp/internal/node/net/cni"
	"kelp/internal/node/net/cni/cnitest"
)

// allows judges a packet as the ruleset's types describe.
func (rs ruleset) allows(p packet) bool {
	if slices.Contains(rs.dns, p.to) && p.port != dnsPort {
		return false
	}
	for _, g := range rs.guards {
		own, other := p.to, p.from
		if g.direction == egress {
			own, other = other, own
		}
		match := func(r rule) bool {
			return (r.peers == none || slices.Contains(rs.peers[r.peers].addrs, other) ||
				slices.ContainsFunc(rs.peers[r.peers].blocks, func(r netipx.IPRange) bool { return r.Contains(other) })) &&
				(r.named == none || slices.Contains(rs.named[r.named].ports, netip.AddrPortFrom(p.to, p.port))) &&
				(r.protocol == 0 || r.protocol == protocolNumbers[p.protocol] && r.first <= p.port && p.port <= r.last)
		}
		if slices.Contains(g.addrs, own) && own != other &&
			!slices.ContainsFunc(g.policies, func(i int) bool { return slices.ContainsFunc(rs.policies[i], match) }) {
			return false
		}
	}
	return true
}

func addresses(texts ...string) (all []netip.Addr) {
	for _, text := range texts {
		all = append(all, netip.MustParseAddr(text))
	}
	return all
}

func TestCompileAgreesWithNaive(t *testing.T) {
	all := []endpoint{dnsEndpoint(cnitest.Plan)}
	sources := addresses("192.0.2.1", "2001:db8::1")
	for i := range 5 {
		e := endpoint{addrs: addresses(fmt.Sprint("10.1.0.", i+2), fmt.Sprint("fd00:1::", i+2))}
		if i > 1 {
			e.link = fmt.Sprint(nodefs.PodLinkPrefix, i)
		}
		all, sources = append(all, e), append(sources, e.addrs...)
	}
	destinations := slices.Concat(sources, all[0].addrs)
	probes := packets(sources, destinations)
	verdicts := map[bool]int{}
	for seed := range uint64(500) {
		c := generator{rand.New(rand.NewPCG(seed, 0)), destinations}.cluster(all)
		rs := compile(c)
		for _, p := range probes {
			want := naive(c, p)
			if verdicts[want]++; rs.allows(p) != want {
				t.Fatalf("seed %d: %v: want allowed to be %t", seed, p, want)
			}
		}
		// Informers list in any order, and that must not look like a change.
		c.endpoints[1], c.endpoints[2] = c.endpoints[2], c.endpoints[1]
		if !reflect.DeepEqual(rs, compile(c)) {
			t.Fatalf("seed %d: the order of other nodes' pods changed the rules", seed)
		}
	}
	if min(verdicts[true], verdicts[false]) < (verdicts[true]+verdicts[false])/10 {
		t.Errorf("the cases are lopsided: %v", verdicts)
	}
}

func TestOddBlocks(t *testing.T) {
	for want, block := range map[string]networkingv1.IPBlock{
		"[10.0.0.0-10.0.0.255]":   {CIDR: "010.0.0.9/24"},
		"[10.0.0.128-10.0.0.255]": {CIDR: "::ffff:10.0.0.0/120", Except: []string{"10.0.0.0/25"}},
		"[]":                      {CIDR: "0.0.0.0/0", Except: []string{"}; flush ruleset"}},
	} {
		c := compiler{cluster: &cluster{}}
		if got := fmt.Sprint(c.resolvePeers("", "a", []networkingv1.NetworkPolicyPeer{{IPBlock: &block}}).blocks); got != want {
			t.Errorf("%v: got %s, want %s", block, got, want)
		}
	}
}

func TestUnknownPodGetsTheStrictestReading(t *testing.T) {
	notX := metav1.LabelSelector{MatchExpressions: []metav1.LabelSelectorRequirement{{Key: "x", Operator: "DoesNotExist"}}}
	a := addresses("10.1.0.2", "10.1.0.3", "192.0.2.1")
	rs := compile(&cluster{
		endpoints: []endpoint{{namespace: "a", link: "pod-known", addrs: a[:1]}, {namespace: "a", link: "pod-unknown", addrs: a[1:2], unknown: true}},
		policies: []*networkingv1.NetworkPolicy{{ObjectMeta: metav1.ObjectMeta{Namespace: "a"}, Spec: networkingv1.NetworkPolicySpec{
			PodSelector: notX, PolicyTypes: []direction{ingress},
			Ingress: []networkingv1.NetworkPolicyIngressRule{{From: []networkingv1.NetworkPolicyPeer{{PodSelector: &notX}, {IPBlock: &networkingv1.IPBlock{CIDR: "192.0.2.0/24"}}}}},
		}}},
	})
	for p, want := range map[packet]bool{{from: a[2], to: a[0]}: true, {from: a[2], to: a[1]}: false, {from: a[1], to: a[0]}: false} {
		if rs.allows(p) != want {
			t.Errorf("%v: want allowed to be %t", p, want)
		}
	}
}

func TestEndpoints(t *testing.T) {
	pod := func(name, node string, edit func(*corev1.Pod)) *corev1.Pod {
		p := &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: "a", Name: name, UID: types.UID(name), Labels: labels.Set{"name": name}},
			Spec:       corev1.PodSpec{NodeName: node},
			Status:     corev1.PodStatus{PodIPs: []corev1.PodIP{{IP: "10.1.9.9"}}},
		}
		if edit != nil {
			edit(p)
		}
		return p
	}
	attachment := func(name, uid, ip string) cni.Attachment {
		return cni.Attachment{Namespace: "a", Name: name, UID: uid, Addrs: addresses(ip)}
	}
	all := endpoints(cnitest.Plan, []*corev1.Pod{
		pod("far", "other", nil),
		pod("far-host", "other", func(p *corev1.Pod) { p.Spec.HostNetwork = true }),
		pod("far-done", "other", func(p *corev1.Pod) { p.Status.Phase = corev1.PodFailed }),
		pod("stopped", "node", nil),
		pod("moved", "node", nil),
		pod("replaced", "node", nil),
		pod("static", "node", func(p *corev1.Pod) { p.Annotations = map[string]string{corev1.MirrorPodAnnotationKey: "hash"} }),
	}, []cni.Attachment{attachment("moved", "moved", "10.1.1.2"), attachment("replaced", "old", "10.1.1.3"), attachment("static", "hash", "10.1.1.4")})
	var got []string
	for _, e := range all[1:] {
		got = append(got, fmt.Sprint(e.labels, e.addrs, e.unknown))
	}
	want := []string{"name=far [10.1.9.9] false", "name=moved [10.1.1.2] false", " [10.1.1.3] true", "name=static [10.1.1.4] false"}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestOnlyAControlPlaneNodeCanAnnouncePrograms(t *testing.T) {
	node := func(name string, api netip.AddrPort) *corev1.Node {
		n := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: member.Member{Index: 1, API: api}.Annotations()}}
		n.Annotations[cni.ProgramsAnnotation] = `[{"link": "pod-habc", "namespace": "` + name + `", "addrs": ["10.244.1.7"], "program": {}}, {"namespace": "none"}]`
		return n
	}
	api := netip.MustParseAddrPort("192.0.2.1:6443")
	all := remotePrograms(cnitest.Plan, []*corev1.Node{node("worker", netip.AddrPort{}), node("server", api), node(cnitest.Plan.Name, api)})
	if len(all) != 1 || all[0].namespace != "server" || all[0].link != "" {
		t.Errorf("want the other control-plane node's program alone, got %+v", all)
	}
}
