package publish

import (
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"kelp/internal/contract/ports"
)

// balancerStatus gives a LoadBalancer the host's addresses once any of its
// ports is open. It reports false while the agent has not answered for them all.
func balancerStatus(s *corev1.Service, results map[string]ports.Result) (corev1.LoadBalancerStatus, bool) {
	var reachable []netip.Addr
	var portStatus []corev1.PortStatus
	for _, p := range s.Spec.Ports {
		r, ok := results[balancerID(s, p)]
		if !ok {
			return corev1.LoadBalancerStatus{}, false
		}
		status := corev1.PortStatus{Port: p.Port, Protocol: p.Protocol}
		if r.Problem != "" {
			status.Error = new(string(r.Reason))
		}
		portStatus = append(portStatus, status)
		for _, ip := range r.Reachable {
			if !slices.Contains(reachable, ip) {
				reachable = append(reachable, ip)
			}
		}
	}
	// The agent relays between families, but a Service shows its own if it can.
	own := slices.DeleteFunc(slices.Clone(reachable), func(ip netip.Addr) bool {
		return !slices.ContainsFunc(clusterIPs(s), func(c netip.Addr) bool { return c.Is4() == ip.Is4() })
	})
	if len(own) > 0 {
		reachable = own
	}
	var status corev1.LoadBalancerStatus
	for _, ip := range reachable {
		// In the default mode, kube-proxy would claim the address inside the node.
		status.Ingress = append(status.Ingress, corev1.LoadBalancerIngress{IP: ip.String(), IPMode: new(corev1.LoadBalancerIPModeProxy), Ports: portStatus})
	}
	return status, true
}
