package config

import "net/netip"

// Network configures the cluster's addresses and its way to and from the host.
type Network struct {
	// Ranges are the IPv4 ranges. They cannot change once the cluster exists.
	Ranges
	// DualStack gives pods and Services IPv6 addresses too. It cannot change
	// once the cluster exists.
	DualStack bool `json:"dualStack,omitempty"`
	// IPv6 holds the IPv6 ranges.
	IPv6 Ranges `json:"ipv6,omitzero"`
	// PublishAddress is the host address on which Services and host ports
	// listen. The default is loopback.
	PublishAddress netip.Addr `json:"publishAddress,omitzero"`
}

func (n *Network) validate() error {
	return n.validateRanges()
}
