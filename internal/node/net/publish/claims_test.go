package publish

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/net/cni"
)

var node = &plan.Node{Name: "node", Addresses: addrs.Plan{
	DualStack: true,
	IPv4:      addrs.Family{Services: netip.MustParsePrefix("10.2.0.0/24"), Nodes: netip.MustParsePrefix("10.3.0.0/24")},
	IPv6:      addrs.Family{Nodes: netip.MustParsePrefix("fd03::/112")},
}}

func meta(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: "default", Name: name, UID: types.UID(name)}
}

func balancer(edits ...func(*corev1.Service)) *corev1.Service {
	s := &corev1.Service{ObjectMeta: meta("web"), Spec: corev1.ServiceSpec{
		Type: corev1.ServiceTypeLoadBalancer, ClusterIPs: []string{"10.2.0.5"},
		Ports: []corev1.ServicePort{{Name: "http", Protocol: corev1.ProtocolTCP, Port: 80, NodePort: 30080}},
	}}
	for _, edit := range edits {
		edit(s)
	}
	return s
}

func summary(all []claim) []string {
	var lines []string
	for _, c := range all {
		if c.OnDemand {
			continue
		}
		line := fmt.Sprint(c.Port, " to ", c.Targets)
		if c.HostIP.IsValid() {
			line += " on " + c.HostIP.String()
		}
		if len(c.SourceRanges) > 0 {
			line += fmt.Sprint(" for ", c.SourceRanges)
		}
		if c.detour {
			line += " by a detour"
		}
		if c.Exact {
			line += " exactly"
		}
		lines = append(lines, line)
	}
	return lines
}

func TestServiceClaims(t *testing.T) {
	type edits = []func(*corev1.Service)
	noNodePort := func(s *corev1.Service) { s.Spec.Ports[0].NodePort = 0 }
	local := func(s *corev1.Service) { s.Spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal }
	ranges := func(texts ...string) func(*corev1.Service) {
		return func(s *corev1.Service) { s.Spec.LoadBalancerSourceRanges = texts }
	}
	slice := &discoveryv1.EndpointSlice{
		ObjectMeta: metav1.ObjectMeta{Namespace: "default", Labels: map[string]string{discoveryv1.LabelServiceName: "web"}},
		Ports:      []discoveryv1.EndpointPort{{Name: new("other"), Port: new(int32(1))}, {Name: new("http"), Port: new(int32(8080))}},
		Endpoints: []discoveryv1.Endpoint{
			{Addresses: []string{"10.1.0.3"}, NodeName: new("node")},
			{Addresses: []string{"10.1.0.2"}, NodeName: new("node")},
			{Addresses: []string{"10.1.0.4"}, NodeName: new("node"), Conditions: discoveryv1.EndpointConditions{Ready: new(false), Terminating: new(true)}},
			{Addresses: []string{"10.1.1.2"}, NodeName: new("far")},
		},
	}
	for name, c := range map[string]struct {
		edits edits
		want  []string
	}{
		"LoadBalancer": {nil, []string{"80 to [10.3.0.10:30080]", "30080 to [10.3.0.10:30080]"}},
		"ClusterIP":    {edits{noNodePort, func(s *corev1.Service) { s.Spec.Type = corev1.ServiceTypeClusterIP }}, nil},
		"dual-stack NodePort": {edits{func(s *corev1.Service) {
			s.Spec.Type, s.Spec.ClusterIPs = corev1.ServiceTypeNodePort, []string{"fd02::5", "10.2.0.5"}
		}}, []string{"30080 to [[fd03::a]:30080 10.3.0.10:30080]"}},
		"another class":       {edits{ranges("192.0.2.0/24"), func(s *corev1.Service) { s.Spec.LoadBalancerClass = new("a.test/b") }}, []string{"30080 to [10.3.0.10:30080]"}},
		"no node port":        {edits{noNodePort}, []string{"80 to [10.2.0.5:80]"}},
		"no node port, local": {edits{noNodePort, local}, []string{"80 to [10.1.0.2:8080 10.1.0.3:8080]"}},
		"no node port, local, affinity": {
			edits{noNodePort, local, func(s *corev1.Service) { s.Spec.SessionAffinity = corev1.ServiceAffinityClientIP }},
			[]string{"80 to [10.1.0.2:8080]"}},
		"no endpoint":      {edits{noNodePort, local, func(s *corev1.Service) { s.Name = "other" }}, []string{"80 to []"}},
		"source ranges":    {edits{ranges(" 192.0.2.9/24 ")}, []string{"80 to [10.3.0.10:30080] for [192.0.2.0/24]", "30080 to [10.3.0.10:30080] for [192.0.2.0/24]"}},
		"unreadable range": {edits{noNodePort, ranges("all")}, []string{"80 to [10.2.0.5:80] for [invalid Prefix]"}},
		"ranges in the annotation": {edits{noNodePort, func(s *corev1.Service) {
			s.Annotations = map[string]string{corev1.AnnotationLoadBalancerSourceRangesKey: "192.0.2.0/24, 2001:db8::/32"}
		}}, []string{"80 to [10.2.0.5:80] for [192.0.2.0/24 2001:db8::/32]"}},
	} {
		got := summary(claims(node, cluster{services: []*corev1.Service{balancer(c.edits...)}, slices: []*discoveryv1.EndpointSlice{slice}}))
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestServicesOnSeveralNodes(t *testing.T) {
	in := cluster{
		services: []*corev1.Service{balancer(func(s *corev1.Service) { s.Spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal })},
		slices: []*discoveryv1.EndpointSlice{{
			ObjectMeta: metav1.ObjectMeta{Namespace: "default", Labels: map[string]string{discoveryv1.LabelServiceName: "web"}},
			Ports:      []discoveryv1.EndpointPort{{Name: new("http"), Port: new(int32(8080))}},
			Endpoints:  []discoveryv1.Endpoint{{Addresses: []string{"10.1.1.2"}, NodeName: new("far")}},
		}},
	}
	for name, c := range map[string]struct {
		node plan.Node
		want []string
	}{
		"a node without the pod": {plan.Node{Name: "node"}, []string{"80 to [10.2.0.5:80] by a detour", "30080 to [10.2.0.5:80] by a detour"}},
		"the node with the pod":  {plan.Node{Name: "far", Index: 1, Role: plan.Worker}, []string{"80 to [10.3.0.11:30080]", "30080 to [10.3.0.11:30080]"}},
		"a sibling":              {plan.Node{Name: "far", Index: 1, Role: plan.Sibling}, nil},
		"a mixed cluster's":      {plan.Node{Name: "node", Index: 1, Role: plan.MixedWorker}, []string{"30080 to [10.3.0.11:30080] exactly"}},
	} {
		c.node.Addresses = node.Addresses
		if got := summary(claims(&c.node, in)); !slices.Equal(got, c.want) {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func hostPortPod(name string) *corev1.Pod {
	return &corev1.Pod{ObjectMeta: meta(name), Spec: corev1.PodSpec{NodeName: "node", Containers: []corev1.Container{{
		Ports: []corev1.ContainerPort{{Protocol: corev1.ProtocolUDP, HostPort: 5353, ContainerPort: 53}, {ContainerPort: 9}},
	}}}}
}

func TestPodClaims(t *testing.T) {
	hostIP := func(ip string) func(*corev1.Pod) {
		return func(p *corev1.Pod) { p.Spec.Containers[0].Ports[0].HostIP = ip }
	}
	asInit := func(policy *corev1.ContainerRestartPolicy) func(*corev1.Pod) {
		return func(p *corev1.Pod) {
			p.Spec.InitContainers, p.Spec.Containers = p.Spec.Containers, nil
			p.Spec.InitContainers[0].RestartPolicy = policy
		}
	}
	open := []string{"5353 to [10.3.0.10:5353 [fd03::a]:5353]"}
	for name, c := range map[string]struct {
		edit func(*corev1.Pod)
		want []string
	}{
		"plain":          {func(*corev1.Pod) {}, open},
		"sidecar":        {asInit(new(corev1.ContainerRestartPolicyAlways)), open},
		"init container": {asInit(nil), nil},
		"another node":   {func(p *corev1.Pod) { p.Spec.NodeName = "far" }, nil},
		"finished":       {func(p *corev1.Pod) { p.Status.Phase = corev1.PodSucceeded }, nil},
		"all of IPv4":    {hostIP("0.0.0.0"), []string{"5353 to [10.3.0.10:5353] on 0.0.0.0"}},
		"the node's":     {hostIP("fd03::a"), []string{"5353 to [[fd03::a]:5353] on fd03::a"}},
		"loopback":       {hostIP("127.0.0.1"), []string{"5353 to [10.1.0.2:53] on 127.0.0.1"}},
		"not started":    {func(p *corev1.Pod) { hostIP("127.0.0.1")(p); p.UID = "new" }, []string{"5353 to [] on 127.0.0.1"}},
		"the API's port": {func(p *corev1.Pod) { p.Spec.Containers[0].Ports[0].HostPort = 6443 }, []string{"6443 to [10.1.0.2:53]"}},
		"no address":     {hostIP("localhost"), nil},
	} {
		pod := hostPortPod("dns")
		c.edit(pod)
		attached := []cni.Attachment{{UID: "dns", Addrs: []netip.Addr{netip.MustParseAddr("10.1.0.2")}}}
		if got := summary(claims(node, cluster{pods: []*corev1.Pod{pod}, attached: attached})); !slices.Equal(got, c.want) {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestOldestClaimComesFirst(t *testing.T) {
	young, old := hostPortPod("a"), hostPortPod("b")
	young.CreationTimestamp, old.CreationTimestamp = metav1.NewTime(time.Unix(2, 0)), metav1.NewTime(time.Unix(1, 0))
	if got := claims(node, cluster{pods: []*corev1.Pod{young, old}}); got[0].Owner != "Pod default/b" {
		t.Errorf("%s comes first", got[0].Owner)
	}
}

func TestBalancersKeepTheOrderOfTheirAddresses(t *testing.T) {
	made := func(name string, second int64, address string) *corev1.Service {
		return balancer(func(s *corev1.Service) {
			s.ObjectMeta, s.Status.LoadBalancer.Ingress = meta(name), []corev1.LoadBalancerIngress{{IP: address}}
			s.CreationTimestamp = metav1.NewTime(time.Unix(second, 0))
		})
	}
	var got []string
	for _, c := range claims(node, cluster{services: []*corev1.Service{
		made("new", 6, ""), made("changed-its-type", 1, "10.2.0.250"), made("a-same-second", 5, "10.2.0.253"), made("first", 5, "10.2.0.254"),
	}}) {
		if c.Port == 80 {
			got = append(got, c.object.Name)
		}
	}
	if want := []string{"first", "a-same-second", "changed-its-type", "new"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestEachBalancerPortHasASpare(t *testing.T) {
	spareOf := func(services ...*corev1.Service) claim {
		t.Helper()
		all := claims(node, cluster{services: services})
		own := all[slices.IndexFunc(all, func(c claim) bool { return c.Port == 80 })]
		spare := all[slices.IndexFunc(all, func(c claim) bool { return c.ID == own.Spare })]
		if !slices.Equal(spare.Targets, own.Targets) || spare.Scheme != "http" {
			t.Errorf("%+v does not stand for %+v", spare, own)
		}
		return spare
	}
	if got := spareOf(balancer()); got.Port != 30080 || got.OnDemand {
		t.Errorf("got %+v, want the node port", got)
	}
	// Users keep this URL, so no release may change the number.
	const fixed = 14828
	bare := balancer(func(s *corev1.Service) { s.Spec.Ports[0].NodePort = 0 })
	if got := spareOf(bare); got.Port != fixed || !got.OnDemand {
		t.Errorf("got %+v, want port %d on demand", got, fixed)
	}
	rival := balancer(func(s *corev1.Service) { s.ObjectMeta, s.Spec.Ports[0].Port = meta("rival"), fixed })
	if got := spareOf(bare, rival); got.Port != fixed+1 {
		t.Errorf("got port %d, want the one after that which a Service has", got.Port)
	}
}

func TestGuessScheme(t *testing.T) {
	for _, c := range []struct {
		protocol corev1.Protocol
		label    string
		number   int32
		want     string
	}{
		{"TCP", "", 80, "http"}, {"TCP", "", 443, "https"}, {"TCP", "websecure", 80, "https"}, {"TCP", "http-metrics", 9100, "http"},
		{"TCP", "kubernetes.io/h2c", 9000, "http"}, {"TCP", "postgres", 5432, ""}, {"UDP", "https", 443, ""},
	} {
		if got := guessScheme(c.protocol, []string{c.label}, c.number); got != c.want {
			t.Errorf("%+v: got %q", c, got)
		}
	}
}
