package publish

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/utils/ptr"

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/contract/ports"
	"kelp/internal/node/net/cni"
	"kelp/internal/node/net/kubeaddr"
)

// claim is a listener that an object wants.
type claim struct {
	ports.Listener
	object corev1.ObjectReference
	seniority
	// balancer is set for a LoadBalancer's own port.
	balancer bool
	// detour is set where the pods should see the client's address, and cannot.
	detour bool
}

// cluster is all that the listeners depend on.
type cluster struct {
	services []*corev1.Service
	slices   []*discoveryv1.EndpointSlice
	pods     []*corev1.Pod
	attached []cni.Attachment
}

// claims lists what the Services and this node's pods want, the most senior
// first, so that it keeps a port that two ask for.
func claims(n *plan.Node, in cluster) []claim {
	var all []claim
	// A sibling's ports on the host are those that the first node has taken.
	if !n.Role.IsSibling() {
		slicesOf := map[[2]string][]*discoveryv1.EndpointSlice{}
		for _, slice := range in.slices {
			service := [2]string{slice.Namespace, slice.Labels[discoveryv1.LabelServiceName]}
			slicesOf[service] = append(slicesOf[service], slice)
		}
		services := slices.DeleteFunc(slices.Clone(in.services), func(s *corev1.Service) bool { return !wantsPorts(n, s) })
		order := seniorities(n, services)
		for _, s := range services {
			all = append(all, serviceClaims(n, s, order[s.UID], slicesOf[[2]string{s.Namespace, s.Name}])...)
		}
	}
	for _, pod := range in.pods {
		if hasHostPorts(n, pod) {
			all = append(all, podClaims(n, pod, in.attached)...)
		}
	}
	// A mixed cluster expects each port under its own number.
	for i := range all {
		all[i].Exact = n.Role.IsMixed()
	}
	slices.SortFunc(all, func(a, b claim) int {
		return cmp.Or(a.since.Compare(b.since), cmp.Compare(a.place, b.place), cmp.Compare(a.ID, b.ID))
	})
	return withSpares(slices.CompactFunc(all, func(a, b claim) bool { return a.ID == b.ID }))
}

// wantsPorts reports whether a Service wants ports of this node.
func wantsPorts(n *plan.Node, s *corev1.Service) bool {
	return balances(n, s) || slices.ContainsFunc(s.Spec.Ports, func(p corev1.ServicePort) bool { return p.NodePort != 0 })
}

func serviceClaims(n *plan.Node, s *corev1.Service, order seniority, endpointSlices []*discoveryv1.EndpointSlice) []claim {
	var all []claim
	for _, p := range s.Spec.Ports {
		c := claim{
			Listener: ports.Listener{
				Owner: "Service " + s.Namespace + "/" + s.Name, Protocol: ports.Protocol(p.Protocol),
				Scheme: guessScheme(p.Protocol, []string{ptr.Deref(p.AppProtocol, ""), p.Name, p.TargetPort.StrVal}, p.Port, p.TargetPort.IntVal),
				// On the node ports too, which would otherwise be a way around.
				SourceRanges: sourceRanges(s),
			},
			object:    corev1.ObjectReference{APIVersion: "v1", Kind: "Service", Namespace: s.Namespace, Name: s.Name, UID: s.UID},
			seniority: order,
		}
		c.Targets, c.detour = serviceTargets(n, s, p, endpointSlices)
		if p.NodePort != 0 {
			c.ID, c.Port = fmt.Sprintf("%s/node/%s/%d", s.UID, p.Protocol, p.NodePort), uint16(p.NodePort)
			all = append(all, c)
		}
		if balances(n, s) {
			// The node port lasts as long as the Service, so it gives a URL that does too.
			c.Spare, c.balancer = c.ID, true
			c.ID, c.Port = fmt.Sprintf("%s/balancer/%s/%d", s.UID, p.Protocol, p.Port), uint16(p.Port)
			all = append(all, c)
		}
	}
	return all
}

// serviceTargets says where the host sends the clients of a Service's port.
func serviceTargets(n *plan.Node, s *corev1.Service, p corev1.ServicePort, endpointSlices []*discoveryv1.EndpointSlice) (_ []netip.AddrPort, detour bool) {
	local := balances(n, s) && keepsClients(s)
	switch {
	case local && onlyElsewhere(n, p, endpointSlices):
		// Nothing sends the client to another host, so its address gives way to an answer.
		return at(clusterIPs(s), p.Port), true
	case p.NodePort != 0:
		var node []netip.Addr
		for _, ip := range clusterIPs(s) {
			node = append(node, familyOf(n, ip).Node(n.Index))
		}
		return at(node, p.NodePort), false
	case local:
		return localTargets(n, s, p, endpointSlices), false
	}
	return at(clusterIPs(s), p.Port), false
}

func clusterIPs(s *corev1.Service) []netip.Addr {
	var ips []netip.Addr
	for _, text := range s.Spec.ClusterIPs {
		if ip := kubeaddr.ParseIP(text); ip.IsValid() {
			ips = append(ips, ip)
		}
	}
	return ips
}

// hasHostPorts reports whether a pod wants ports of this node.
func hasHostPorts(n *plan.Node, pod *corev1.Pod) bool {
	return pod.Spec.NodeName == n.Name && !kubeaddr.Finished(pod) && len(hostPorts(pod)) > 0
}

func podClaims(n *plan.Node, pod *corev1.Pod, attached []cni.Attachment) []claim {
	var all []claim
	for _, p := range hostPorts(pod) {
		hostIP := kubeaddr.ParseIP(p.HostIP)
		if p.HostIP != "" && !hostIP.IsValid() {
			continue // The plugin refuses the pod, and says why.
		}
		all = append(all, claim{
			Listener: ports.Listener{
				ID:    fmt.Sprintf("%s/%s/%s/%d", pod.UID, hostIP, p.Protocol, p.HostPort),
				Owner: "Pod " + pod.Namespace + "/" + pod.Name, Protocol: ports.Protocol(p.Protocol),
				Port: uint16(p.HostPort), HostIP: hostIP, Targets: hostPortTargets(n, pod, p, attached),
				Scheme: guessScheme(p.Protocol, []string{p.Name}, p.HostPort, p.ContainerPort),
			},
			object:    corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID},
			seniority: seniority{since: pod.CreationTimestamp.Time},
		})
	}
	return all
}

// hostPorts includes every port of a hostNetwork pod, for which the API server
// fills in hostPort.
func hostPorts(pod *corev1.Pod) []corev1.ContainerPort {
	return slices.DeleteFunc(kubeaddr.Ports(pod), func(p corev1.ContainerPort) bool { return p.HostPort == 0 })
}

// hostPortTargets prefers the node's address, which is known before the pod
// starts. A hostIP that is not the node's names an address of the host, at
// which the agent cannot reach the node; then it goes straight to the pod.
func hostPortTargets(n *plan.Node, pod *corev1.Pod, p corev1.ContainerPort, attached []cni.Attachment) []netip.AddrPort {
	var node []netip.Addr
	hostIP := kubeaddr.ParseIP(p.HostIP)
	for _, f := range n.Addresses.Families() {
		ip := f.Node(n.Index)
		if p.HostIP == "" || hostIP == ip || hostIP.IsUnspecified() && hostIP.Is4() == ip.Is4() || pod.Spec.HostNetwork {
			node = append(node, ip)
		}
	}
	// For clients on the host, the node's API port always leads to the API server.
	if len(node) > 0 && (p.HostPort != nodefs.APIPort || pod.Spec.HostNetwork) {
		return at(node, p.HostPort)
	}
	for _, a := range attached {
		if a.Is(string(pod.UID), pod.Annotations) {
			return at(a.Addrs, p.ContainerPort)
		}
	}
	return nil
}

func familyOf(n *plan.Node, ip netip.Addr) addrs.Family {
	if ip.Is4() {
		return n.Addresses.IPv4
	}
	return n.Addresses.IPv6
}

func at(ips []netip.Addr, port int32) []netip.AddrPort {
	var targets []netip.AddrPort
	for _, ip := range ips {
		targets = append(targets, netip.AddrPortFrom(ip, uint16(port)))
	}
	return targets
}
