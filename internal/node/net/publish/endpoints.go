package publish

import (
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/utils/ptr"

	"kelp/internal/contract/plan"
	"kelp/internal/contract/ports"
	"kelp/internal/node/net/kubeaddr"
)

// In these, all are the slices of one Service.

// localTargets serves a LoadBalancer port that has no node port and must keep
// the client's address, which kube-proxy would masquerade at the cluster IP.
func localTargets(n *plan.Node, s *corev1.Service, p corev1.ServicePort, all []*discoveryv1.EndpointSlice) []netip.AddrPort {
	limit := ports.MaxTargets / 2
	if s.Spec.SessionAffinity == corev1.ServiceAffinityClientIP {
		limit = 1 // The agent gives targets turns, so a client stays only with the sole one.
	}
	var targets []netip.AddrPort
	for _, ip := range clusterIPs(s) {
		local := endpointsOn(n.Name, p, all, ip.Is4())
		targets = append(targets, local[:min(len(local), limit)]...)
	}
	return targets
}

// onlyElsewhere reports whether other nodes have endpoints, and this one none.
func onlyElsewhere(n *plan.Node, p corev1.ServicePort, all []*discoveryv1.EndpointSlice) bool {
	has := func(node string) bool {
		return len(endpointsOn(node, p, all, true))+len(endpointsOn(node, p, all, false)) > 0
	}
	return !has(n.Name) && has("")
}

// endpointsOn gives those of a node, or with "" of all: the ready ones, or else
// those that serve while they stop.
func endpointsOn(node string, p corev1.ServicePort, all []*discoveryv1.EndpointSlice, v4 bool) []netip.AddrPort {
	var ready, stopping []netip.AddrPort
	for _, slice := range all {
		i := slices.IndexFunc(slice.Ports, func(e discoveryv1.EndpointPort) bool { return ptr.Deref(e.Name, "") == p.Name && e.Port != nil })
		for _, e := range slice.Endpoints {
			if i < 0 || len(e.Addresses) == 0 || node != "" && ptr.Deref(e.NodeName, "") != node {
				continue
			}
			to := netip.AddrPortFrom(kubeaddr.ParseIP(e.Addresses[0]), uint16(*slice.Ports[i].Port))
			switch {
			case !to.IsValid() || to.Addr().Is4() != v4:
			case ptr.Deref(e.Conditions.Ready, true):
				ready = append(ready, to)
			case ptr.Deref(e.Conditions.Serving, true) && ptr.Deref(e.Conditions.Terminating, false):
				stopping = append(stopping, to)
			}
		}
	}
	if len(ready) == 0 {
		ready = stopping
	}
	slices.SortFunc(ready, netip.AddrPort.Compare)
	return slices.Compact(ready)
}
