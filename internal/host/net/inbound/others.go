package inbound

import (
	"net/netip"

	"kelp/internal/host/net/quota"
)

// OtherUsers lets the host's other users through a TCP route that is OwnerOnly.
type OtherUsers struct {
	// Admitted reports whether they may connect now.
	Admitted func() bool
	// Source is where the target sees them come from, so that it can tell them from the owner.
	Source netip.Addr
	// Share bounds their connections, which also count in the last of the server's pools.
	Share *quota.Pool
}

// take returns a slot for a client, as the function that gives it back, or nil.
func (l *listener) take(client netip.Addr, isOther bool) (giveBack func()) {
	if !isOther {
		for _, pool := range l.pools {
			if pool.Take(client) {
				return func() { pool.Return(client) }
			}
		}
		return nil
	}
	o, pool := l.route.Others, l.pools[len(l.pools)-1]
	if !o.Share.Take(o.Source) {
		return nil
	} else if !pool.Take(o.Source) {
		o.Share.Return(o.Source)
		return nil
	}
	return func() {
		pool.Return(o.Source)
		o.Share.Return(o.Source)
	}
}
