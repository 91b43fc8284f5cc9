package mesh

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.zx2c4.com/wireguard/device"

	"kelp/internal/contract/member"
	"kelp/internal/host/net/transit"
)

const (
	// tendEvery is how often routes and sessions are looked at.
	tendEvery = 2 * time.Second
	// keepaliveSeconds holds a NAT's mapping open, and keeps sessions fresh.
	keepaliveSeconds = 25
	// A call is repeated after firstPause, and then ever more slowly. WireGuard's
	// own pause is 5 s from the start, which a joiner would always wait out: its
	// first handshake is ahead of the news of it.
	firstPause = 100 * time.Millisecond
	lastPause  = 2 * time.Second
	// patientCalls is how many a packet waits for.
	patientCalls = 8
)

// peers keeps WireGuard's peers, and the file of them, in step with the cluster.
type peers struct {
	Settings
	bind     *bind
	device   *device.Device
	changed  chan struct{}
	complain func(string, ...any)
	// endpoints are those of the peers' ranges, for the packets' goroutines.
	endpoints atomic.Pointer[map[netip.Prefix]netip.AddrPort]

	mu sync.Mutex
	// members are as the node names them, and saved as the file does.
	members, saved []member.Member
	byKey          map[member.Key]*peer
	own            netip.AddrPort
}

type peer struct {
	member.Member
	session
	// heard is the endpoint of the last session, which behind a NAT is not the
	// one that the peer announces, and source the host's address towards it, as
	// of routed.
	heard  netip.AddrPort
	source netip.Addr
	routed time.Time
	// calls counts the handshakes begun since one was found to be needed. It is 0
	// while none is. The last began at called, and the next is due.
	calls       int
	called, due time.Time
}

func newPeers(s Settings, w *bind) *peers {
	ps := &peers{Settings: s, bind: w, complain: complainer(), changed: make(chan struct{}, 1), byKey: map[member.Key]*peer{}, own: s.Mesh.Endpoint}
	ps.endpoints.Store(new(map[netip.Prefix]netip.AddrPort))
	return ps
}

func (ps *peers) exchange(members []member.Member) (netip.AddrPort, error) {
	err := ps.set(members)
	ps.mu.Lock()
	defer ps.mu.Unlock()
	return ps.own, err
}

// set replaces the members.
func (ps *peers) set(members []member.Member) error {
	members = ps.vet(members)
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if slices.Equal(members, ps.members) {
		return nil
	}
	var removals, additions strings.Builder
	gone := maps.Clone(ps.byKey)
	for _, m := range members {
		p := ps.byKey[m.MeshKey]
		switch {
		case m.Index == ps.Spec.Index:
			continue
		case p == nil || p.Index != m.Index:
			p = &peer{due: time.Now()}
			fmt.Fprintf(&additions, "public_key=%x\n", m.MeshKey[:])
			for _, r := range rangesOf(ps.Spec, m.Index) {
				fmt.Fprintf(&additions, "allowed_ip=%s\n", r)
			}
			slog.Info("added a node", "name", m.Name, "endpoint", m.Endpoint)
		default:
			delete(gone, m.MeshKey)
			if m.Endpoint != p.Endpoint && m.Endpoint != p.heard {
				p.calls, p.due = 0, time.Now()
			}
		}
		p.Member, ps.byKey[m.MeshKey] = m, p
	}
	for key, p := range gone {
		if ps.byKey[key] == p {
			delete(ps.byKey, key)
		}
		fmt.Fprintf(&removals, "public_key=%x\nremove=true\n", key[:])
		slog.Info("removed a node", "name", p.Name)
	}
	ps.members = members
	select {
	case ps.changed <- struct{}{}:
	default:
	}
	return ps.device.IpcSet(removals.String() + additions.String())
}

// tend keeps the sessions up until ctx ends.
func (ps *peers) tend(ctx context.Context) error {
	for {
		pause, err := ps.look(time.Now())
		if err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return nil
		case <-ps.changed:
		case <-time.After(pause):
		}
	}
}

// look does what is due, and says when to look again.
func (ps *peers) look(now time.Time) (pause time.Duration, err error) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	sessions, err := readSessions(ps.device)
	if err != nil {
		return 0, err
	}
	pause = tendEvery
	endpoints := map[netip.Prefix]netip.AddrPort{}
	inUse := map[netip.AddrPort]bool{}
	for key, p := range ps.byKey {
		var source netip.Addr
		p.session = sessions[key]
		if path := ps.bind.path(p.at); path != nil && now.Sub(p.routed) >= tendEvery/2 {
			p.routed, source = now, path.reroute().source
			if p.calls == 0 {
				ps.bind.probe(path, endpoint{to: p.at})
			}
		}
		if to, ok := p.review(now, source); ok {
			if err := ps.call(p, to); err != nil {
				return 0, err
			}
		}
		if !p.due.IsZero() {
			// Many silent peers must not keep this busy.
			pause = min(pause, max(p.due.Sub(now), firstPause))
		}
		inUse[p.at], inUse[p.Endpoint] = true, true
		for _, r := range rangesOf(ps.Spec, p.Index) {
			endpoints[r] = p.at
		}
	}
	ps.bind.keepPaths(inUse)
	ps.endpoints.Store(&endpoints)
	ps.follow()
	ps.save()
	return pause, nil
}

// review takes note of the session, and of the host's address towards the peer.
// It says whether to begin a handshake now, and where.
func (p *peer) review(now time.Time, source netip.Addr) (to netip.AddrPort, call bool) {
	alive := now.Sub(p.handshake) < device.RejectAfterTime
	if p.calls > 0 && p.handshake.After(p.called) || p.calls == 0 && alive && !p.heard.IsValid() {
		p.calls, p.due = 0, time.Time{}
	}
	moved := source.IsValid() && p.source.IsValid() && source != p.source
	p.source = cmp.Or(source, p.source)
	if p.calls == 0 && alive {
		p.heard = p.at
	}
	if moved || !alive && p.due.IsZero() {
		p.calls, p.due = 0, now
	}
	if p.due.IsZero() || now.Before(p.due) {
		return to, false
	}
	// The two endpoints take turns, and each has its own time to answer.
	if to = cmp.Or(p.heard, p.Endpoint); p.calls%2 == 1 {
		to = cmp.Or(p.Endpoint, p.heard)
	}
	// Two calls that cross both fail, so the pauses differ.
	pause := min(firstPause<<min(p.calls/2, 8), lastPause)
	p.calls, p.called, p.due = p.calls+1, now, now.Add(pause+rand.N(pause))
	return to, to.IsValid()
}

func (ps *peers) call(p *peer, to netip.AddrPort) error {
	handle := ps.device.LookupPeer(device.NoisePublicKey(p.MeshKey))
	if handle == nil {
		return fmt.Errorf("WireGuard has lost the node %s", p.Name)
	}
	handle.SetEndpointFromPacket(&endpoint{to: to})
	if p.calls > patientCalls {
		handle.FlushStagedPackets() // Each holds 64 KiB, and is stale by now.
	}
	// Nothing else lifts WireGuard's limit of one handshake in 5 s.
	handle.ExpireCurrentKeypairs()
	_ = handle.SendHandshakeInitiation(false) // It logs its errors.
	return ps.device.IpcSet(fmt.Sprintf("public_key=%x\npersistent_keepalive_interval=%d\n", p.MeshKey[:], keepaliveSeconds))
}

// follow moves the own endpoint with the host's route to the control plane.
func (ps *peers) follow() {
	if !ps.Mesh.Follow || ps.own.Addr().IsLoopback() {
		return
	}
	for _, m := range ps.members {
		if p := ps.byKey[m.MeshKey]; p != nil && m.ControlPlane() && p.calls == 0 {
			if own := netip.AddrPortFrom(p.source, ps.own.Port()); ps.usable(own) {
				ps.own = own
				return
			}
		}
	}
}

// save records where each peer was last heard, which is where a node that
// starts must call one that is behind a NAT.
func (ps *peers) save() {
	members := slices.Clone(ps.members)
	for i, m := range members {
		if p := ps.byKey[m.MeshKey]; p != nil && p.calls == 0 && ps.usable(p.heard) {
			members[i].Endpoint = p.heard
		}
	}
	if slices.Equal(members, ps.saved) {
		return
	}
	if err := ps.Mesh.Peers.Save(members); err != nil {
		ps.complain("cannot record the cluster's nodes: %v", err)
		return
	}
	ps.saved = members
}

// pathTo finds the path to a pod or a node, if there is one.
func (ps *peers) pathTo(a netip.Addr) *path {
	family, endpoints := ps.Spec.Addresses.IPv4, *ps.endpoints.Load()
	if a.Is6() {
		family = ps.Spec.Addresses.IPv6
	}
	pods, _ := a.Prefix(family.SliceBits())
	return ps.bind.path(cmp.Or(endpoints[pods], endpoints[netip.PrefixFrom(a, a.BitLen())]))
}

func (ps *peers) cuts(to netip.Addr, segments int) bool {
	p := ps.pathTo(to)
	return p != nil && p.cuts(segments)
}

// segmentFrom is the largest TCP packet that takes one datagram on its way to a.
func (ps *peers) segmentFrom(a netip.Addr) int {
	p := ps.pathTo(a)
	if p == nil {
		p = &path{to: netip.AddrPortFrom(netip.IPv6Unspecified(), 0)}
		p.mtu.Store(safeMTU)
	}
	return min(transit.MeshSegment, (p.room()-device.MessageTransportSize)&^(device.PaddingMultiple-1))
}
