package cluster

import (
	"fmt"
	"net/netip"

	"kelp/internal/contract/member"
	"kelp/internal/host/keeper"
	"kelp/internal/host/probe"
	"kelp/internal/host/state"
	"kelp/internal/sys/health"
)

// checkRoutes warns of the host's networks that the cluster's ranges hide now.
func checkRoutes(r *state.Record) (found health.Report) {
	ranges, err := probe.Ranges()
	if err != nil {
		return health.Warning("%v", err)
	}
	for _, note := range overlapNotes(r.Addresses, ranges) {
		found.Add(health.Warning("%s; if pods need those, make a new cluster while the host has that route", note))
	}
	return found
}

// checkAdvertised fails if the host has lost the address at which m takes joiners.
// The API does not follow by itself, since the user chose the network that it is open to.
func checkAdvertised(c state.Cluster, m *member.Member) error {
	if m == nil || !m.ControlPlane() || hostHas(m.API.Addr()) {
		return nil
	}
	return fmt.Errorf("the host no longer has the advertised address %s, so no node can join or renew its certificates here; run %s, then %s with one of %s",
		m.API.Addr(), Command(c, "down"), Command(c, "up --advertise-address IP"), hostAddresses())
}

// dropLostAddress keeps s from offering an address that leads nowhere, and says why.
func dropLostAddress(c state.Cluster, s *keeper.Status) {
	if err := checkAdvertised(c, s.Member); err != nil {
		s.Health.Add(health.Warning("%v", err))
		// The mesh listens at every address.
		s.Member.Endpoint = netip.AddrPortFrom(netip.PrefixFrom(s.Member.API.Addr(), 0).Masked().Addr(), s.Member.Endpoint.Port())
		s.Member.API = netip.AddrPort{}
	}
}
