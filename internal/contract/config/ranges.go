package config

import (
	"errors"
	"net/netip"
)

// Ranges are the address ranges of one IP version. For each that is left out,
// kelp picks one clear of the host's routes.
type Ranges struct {
	// PodCIDR is the range of the pods' addresses. An IPv4 range may be a /8 to /24,
	// and defaults to 10.244.0.0/16. An IPv6 range may be a /48 to /64.
	PodCIDR netip.Prefix `json:"podCIDR,omitzero"`
	// ServiceCIDR is the range of the cluster IPs. An IPv4 range may be a /12 to /27,
	// and defaults to 10.96.0.0/16. An IPv6 range may be a /108 to /123.
	ServiceCIDR netip.Prefix `json:"serviceCIDR,omitzero"`
	// NodeCIDR is the range of the nodes' addresses inside the cluster. An IPv4 range
	// may be a /8 to /27, and defaults to 10.97.0.0/22. An IPv6 range may be a /48 to
	// /123.
	NodeCIDR netip.Prefix `json:"nodeCIDR,omitzero"`
}

// rangeRule bounds one range. Upstream sets the bounds of the pod and Service
// ranges; the others leave room for the fixed addresses.
type rangeRule struct {
	path              string
	prefix            netip.Prefix
	ipv6              bool
	shortest, longest int
}

var unusable = []netip.Prefix{
	netip.MustParsePrefix("0.0.0.0/8"), netip.MustParsePrefix("127.0.0.0/8"),
	netip.MustParsePrefix("169.254.0.0/16"), netip.MustParsePrefix("224.0.0.0/3"),
	netip.MustParsePrefix("::/8"), netip.MustParsePrefix("fe80::/10"), netip.MustParsePrefix("ff00::/8"),
}

func (n *Network) validateRanges() error {
	var errs []error
	var earlier []rangeRule
	for _, r := range []rangeRule{
		{"network.podCIDR", n.PodCIDR, false, 8, 24},
		{"network.serviceCIDR", n.ServiceCIDR, false, 12, 27},
		{"network.nodeCIDR", n.NodeCIDR, false, 8, 27},
		{"network.ipv6.podCIDR", n.IPv6.PodCIDR, true, 48, 64},
		{"network.ipv6.serviceCIDR", n.IPv6.ServiceCIDR, true, 108, 123},
		{"network.ipv6.nodeCIDR", n.IPv6.NodeCIDR, true, 48, 123},
	} {
		if r.prefix.IsValid() {
			errs = append(errs, r.check(earlier))
			earlier = append(earlier, r)
		}
	}
	return errors.Join(errs...)
}

func (r rangeRule) check(earlier []rangeRule) error {
	switch p := r.prefix; {
	case r.ipv6 && p.Addr().Is4():
		return fieldErrorf(r.path, "%s is not an IPv6 range", p)
	case !r.ipv6 && !p.Addr().Is4():
		return fieldErrorf(r.path, "%s is not an IPv4 range; IPv6 ranges go under network.ipv6", p)
	case p != p.Masked():
		return fieldErrorf(r.path, "%s has host bits set; the range is %s", p, p.Masked())
	case p.Bits() < r.shortest || p.Bits() > r.longest:
		return fieldErrorf(r.path, "%s must have a prefix length from /%d to /%d", p, r.shortest, r.longest)
	}
	for _, u := range unusable {
		if u.Overlaps(r.prefix) {
			return fieldErrorf(r.path, "%s overlaps %s, which is reserved", r.prefix, u)
		}
	}
	for _, other := range earlier {
		if other.prefix.Overlaps(r.prefix) {
			return fieldErrorf(r.path, "%s overlaps %s (%s); choose ranges that are apart", r.prefix, other.path, other.prefix)
		}
	}
	return nil
}
