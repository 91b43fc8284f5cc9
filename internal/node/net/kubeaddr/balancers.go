package kubeaddr

import (
	"cmp"
	"math"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"kelp/internal/contract/addrs"
)

// IsBalancer reports whether a Service is a LoadBalancer that names no other controller.
func IsBalancer(s *corev1.Service) bool {
	return s.Spec.Type == corev1.ServiceTypeLoadBalancer && s.Spec.LoadBalancerClass == nil
}

// NoRank is the rank of a LoadBalancer that has no address yet.
const NoRank = math.MaxInt

// Rank is the rank of the address in a LoadBalancer's status.
func Rank(addresses addrs.Plan, s *corev1.Service) int {
	for _, ingress := range s.Status.LoadBalancer.Ingress {
		if rank, ok := addresses.BalancerRank(ParseIP(ingress.IP)); ok {
			return rank
		}
	}
	return NoRank
}

// Balancers returns those of the Services that are LoadBalancers, in the order in
// which they became so. Only their ranks record that: a creation time counts whole
// seconds, and stays when a Service changes its type.
func Balancers(addresses addrs.Plan, services []*corev1.Service) []*corev1.Service {
	all := slices.DeleteFunc(slices.Clone(services), func(s *corev1.Service) bool { return !IsBalancer(s) })
	slices.SortFunc(all, func(a, b *corev1.Service) int {
		return cmp.Or(
			cmp.Compare(Rank(addresses, a), Rank(addresses, b)),
			a.CreationTimestamp.Compare(b.CreationTimestamp.Time),
			// Resource versions are decimal numbers.
			cmp.Compare(len(a.ResourceVersion), len(b.ResourceVersion)), cmp.Compare(a.ResourceVersion, b.ResourceVersion),
			cmp.Compare(a.UID, b.UID),
		)
	})
	return all
}
