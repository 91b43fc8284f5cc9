package publish

import (
	"fmt"
	"hash/fnv"
	"net/netip"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"kelp/internal/contract/plan"
	"kelp/internal/node/net/kubeaddr"
)

// balances reports whether this node's host opens the Service's own ports. Every
// host does, so that none is needed. A mixed cluster has its own load balancers.
func balances(n *plan.Node, s *corev1.Service) bool {
	return !n.Role.IsMixed() && kubeaddr.IsBalancer(s)
}

// keepsClients reports whether the Service's pods should see their clients' addresses.
func keepsClients(s *corev1.Service) bool {
	return s.Spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal
}

// sourceRanges keeps a range that it cannot read, as the zero prefix: the agent
// then refuses the listener, where leaving it out could admit everyone.
func sourceRanges(s *corev1.Service) []netip.Prefix {
	if !kubeaddr.IsBalancer(s) {
		return nil
	}
	texts := s.Spec.LoadBalancerSourceRanges
	if list := strings.TrimSpace(s.Annotations[corev1.AnnotationLoadBalancerSourceRangesKey]); len(texts) == 0 && list != "" {
		texts = strings.Split(list, ",")
	}
	var ranges []netip.Prefix
	for _, text := range texts {
		ranges = append(ranges, kubeaddr.ParseCIDR(strings.TrimSpace(text)))
	}
	return ranges
}

// seniority orders the claims to a port.
type seniority struct {
	since time.Time
	place int
}

// seniorities keeps LoadBalancers in the order in which they became so. Then the
// one that was first to get a port on the host is also first after a restart.
func seniorities(n *plan.Node, services []*corev1.Service) map[types.UID]seniority {
	all := map[types.UID]seniority{}
	for _, s := range services {
		all[s.UID] = seniority{since: s.CreationTimestamp.Time}
	}
	var last seniority
	for _, s := range kubeaddr.Balancers(n.Addresses, services) {
		if last.place++; s.CreationTimestamp.After(last.since) {
			last.since = s.CreationTimestamp.Time
		}
		all[s.UID] = last
	}
	return all
}

// The ports of spares lie above those that browsers refuse, and below those of
// kelp's API servers, the node ports and the kernel's own.
const firstSparePort, sparePorts = 11000, 9000

// withSpares gives each LoadBalancer port that has no node port another spare. Its
// number comes from the Service's name, so it is the same at each start and on each host.
func withSpares(all []claim) []claim {
	taken := map[string]bool{}
	key := func(c claim) string { return fmt.Sprint(c.Protocol, c.Port) }
	for _, c := range all {
		taken[key(c)] = true
	}
	var spares []claim
	for i, c := range all {
		if !c.balancer || c.Spare != "" {
			continue
		}
		hash := fnv.New32a()
		_, _ = fmt.Fprint(hash, c.Owner, " ", c.Port) // A hash never fails.
		spare := c
		spare.ID, spare.OnDemand = c.ID+"/spare", true
		for step := range uint32(sparePorts) {
			if spare.Port = uint16(firstSparePort + (hash.Sum32()%sparePorts+step)%sparePorts); !taken[key(spare)] {
				taken[key(spare)], all[i].Spare = true, spare.ID
				spares = append(spares, spare)
				break
			}
		}
	}
	return slices.Concat(all, spares)
}
