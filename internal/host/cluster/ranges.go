package cluster

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/config"
	"kelp/internal/host/state"
)

// namedRange is an address range and the setting that holds it.
type namedRange struct {
	setting string
	prefix  netip.Prefix
}

func namedRanges(p addrs.Plan) []namedRange {
	return []namedRange{
		{"network.podCIDR", p.IPv4.Pods}, {"network.serviceCIDR", p.IPv4.Services}, {"network.nodeCIDR", p.IPv4.Nodes},
		{"network.ipv6.podCIDR", p.IPv6.Pods}, {"network.ipv6.serviceCIDR", p.IPv6.Services}, {"network.ipv6.nodeCIDR", p.IPv6.Nodes},
	}
}

func wantedAddresses(n config.Network) addrs.Plan {
	return addrs.Plan{
		IPv4:      addrs.Family{Pods: n.PodCIDR, Services: n.ServiceCIDR, Nodes: n.NodeCIDR},
		IPv6:      addrs.Family{Pods: n.IPv6.PodCIDR, Services: n.IPv6.ServiceCIDR, Nodes: n.IPv6.NodeCIDR},
		DualStack: n.DualStack,
	}
}

// checkFixed refuses a change to what the cluster's objects depend on. A
// setting that is left out is no change.
func checkFixed(c state.Cluster, have addrs.Plan, n config.Network) error {
	var errs []error
	refuse := func(setting string, is any) {
		errs = append(errs, fmt.Errorf("%s: it is %v, and cannot change once a cluster exists; keep it, use another --name, or run %s first", setting, is, Command(c, "delete")))
	}
	for i, want := range namedRanges(wantedAddresses(n)) {
		if is := namedRanges(have)[i].prefix; want.prefix.IsValid() && want.prefix != is {
			refuse(want.setting, is)
		}
	}
	if n.DualStack && !have.DualStack {
		refuse("network.dualStack", false)
	}
	return errors.Join(errs...)
}

// checkWanted refuses a range that the user asks for and that would swallow
// one of the host's. A part of a wider route may well be free.
func checkWanted(wanted addrs.Plan, host []netip.Prefix) error {
	for _, r := range namedRanges(wanted) {
		for _, h := range host {
			if r.prefix.Overlaps(h) && r.prefix.Bits() <= h.Bits() {
				return fmt.Errorf("%s: %s overlaps %s, which the host uses; choose another range, or leave it out", r.setting, r.prefix, h)
			}
		}
	}
	return nil
}

// overlapNotes says which of the host's networks the cluster's ranges hide.
func overlapNotes(p addrs.Plan, host []netip.Prefix) []string {
	var notes []string
	for _, r := range namedRanges(p) {
		if i := slices.IndexFunc(host, r.prefix.Overlaps); i >= 0 {
			notes = append(notes, fmt.Sprintf("%s (%s) overlaps the host's %s: the cluster cannot reach the host's addresses in both", r.setting, r.prefix, host[i]))
		}
	}
	return notes
}
