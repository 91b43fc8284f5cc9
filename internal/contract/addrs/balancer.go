package addrs

import (
	"encoding/binary"
	"net/netip"
)

// LoadBalancers take their addresses from the top of the Service range, which
// every cluster has, and which has room for more of them than any other.

// fixedServices is how many addresses at the bottom of the Service range are
// kept for it: up to that of the DNS Service.
const fixedServices = 11

// Balancers is how many addresses LoadBalancers can have.
func (f Family) Balancers() int {
	return 1<<(f.Services.Addr().BitLen()-f.Services.Bits()) - fixedServices - 1
}

// Balancer is the LoadBalancer address with this rank. Rank 0 is the highest.
func (f Family) Balancer(rank int) netip.Addr {
	return nth(f.Services, fixedServices+f.Balancers()-1-rank)
}

// BalancerRank is the reverse of Family.Balancer. It reports false for an address
// that no LoadBalancer can have.
func (p Plan) BalancerRank(a netip.Addr) (rank int, ok bool) {
	low := func(a netip.Addr) uint32 { b := a.As16(); return binary.BigEndian.Uint32(b[12:]) }
	for _, f := range p.Families() {
		if f.Services.Contains(a) {
			rank = int(low(f.Balancer(0))) - int(low(a))
			return rank, rank >= 0 && rank < f.Balancers()
		}
	}
	return 0, false
}
