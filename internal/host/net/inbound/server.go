// Package inbound publishes a node's ports on the host. It accepts on the
// host's sockets and connects from the gateway with the client's own address,
// so that pods see who calls.
package inbound

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/ports"
	"kelp/internal/host/net/access"
	"kelp/internal/host/net/direct"
	"kelp/internal/host/net/poll"
	"kelp/internal/host/net/quota"
	"kelp/internal/host/net/refusal"
	"kelp/internal/host/net/relay"
	"kelp/internal/host/net/sock"
)

// Server relays for listeners on one loop.
type Server struct {
	// Direct is set, before the loop runs, if pods may have direct sockets.
	Direct *direct.Pods

	loop     *poll.Loop
	policy   *access.Policy
	refusals *refusal.Log
	pools    []*quota.Pool
	owners   *Owners
	streams  *relay.Streams
	batch    *relay.Batch
	flows    *relay.Flows[udpSockets]
}

// NewServer makes a server whose loop must run in the gateway's namespace.
// A connection takes a slot from the first of pools that has one.
func NewServer(loop *poll.Loop, policy *access.Policy, owners *Owners, refusals *refusal.Log, bulk *relay.Bulk, pools ...*quota.Pool) *Server {
	return &Server{
		loop: loop, policy: policy, refusals: refusals, pools: pools, owners: owners,
		streams: relay.NewStreams(loop, bulk), batch: relay.NewBatch(loop),
		flows: relay.NewFlows(loop, pools[0], func(s udpSockets) { loop.Drop(s.inner.FD) }),
	}
}

// Route says who may use a listener, and where they are sent.
type Route struct {
	Targets      []netip.AddrPort
	SourceRanges []netip.Prefix
	OwnerOnly    bool
	// API is set if the listener is the API's, which no setting opens to other users.
	API bool
	// Others may be set with OwnerOnly.
	Others *OtherUsers
}

// listener is one socket on the host.
type listener struct {
	*Server
	fd       int
	protocol byte
	address  netip.AddrPort
	route    Route
	turn     int
	// placed says where the settings now put a published port, and is nil for a fixed one.
	placed func() placement
}

var errNoOwners = errors.New("the kernel cannot say who owns a socket")

const loadOwners = "ask an admin to run: modprobe -a tcp_diag udp_diag"

// Listen opens a listener for good, even while the host lacks the address.
func (s *Server) Listen(ctx context.Context, protocol ports.Protocol, address netip.AddrPort, route Route) error {
	_, err := s.listen(ctx, protocol, address, route, nil, sock.Int(unix.SOL_IP, unix.IP_FREEBIND, 1))
	if errors.Is(err, errNoOwners) {
		return fmt.Errorf("%w; %s", err, loadOwners)
	}
	return err
}

func hostSocket(protocol ports.Protocol) sock.Spec {
	if protocol == ports.UDP {
		return relay.UDP(sock.OneVersion, sock.Destinations)
	}
	return relay.TCP(sock.OneVersion, sock.ReuseAddr)
}

// listen must be called in the host's namespace, while the loop runs.
func (s *Server) listen(ctx context.Context, protocol ports.Protocol, address netip.AddrPort, route Route, placed func() placement, more ...sock.Option) (*listener, error) {
	l := &listener{Server: s, protocol: unix.IPPROTO_TCP, address: address, route: route, placed: placed}
	spec, ready := hostSocket(protocol), l.accept
	if protocol == ports.UDP {
		l.protocol, ready = unix.IPPROTO_UDP, l.receive
	}
	spec.Options = append(spec.Options, more...)
	var err error
	if l.fd, err = spec.Listen(address); err != nil {
		return nil, err
	}
	return l, s.loop.Do(ctx, func() error {
		if route.OwnerOnly && !s.owners.knows(l.protocol, l.fd) {
			unix.Close(l.fd)
			return errNoOwners
		}
		return s.loop.Add(l.fd, unix.EPOLLIN, poll.Func(ready))
	})
}

// reroute also ends the UDP flows that the new route would not have opened.
func (l *listener) reroute(route Route) {
	l.loop.Post(func() {
		l.route = route
		l.flows.CloseIf(func(f *udpFlow) bool {
			return f.Value.listener == l && (!slices.Contains(route.Targets, f.Value.target) || !route.covers(f.Key.Src.Addr()))
		})
	})
}

// close frees the port before it returns. Open TCP connections go on.
func (l *listener) close(ctx context.Context) {
	// If the loop has ended, it has closed the socket.
	_ = l.loop.Do(ctx, func() error {
		l.flows.CloseIf(func(f *udpFlow) bool { return f.Value.listener == l })
		l.loop.Drop(l.fd)
		return nil
	})
}

func (r Route) covers(client netip.Addr) bool {
	client = client.WithZone("")
	return len(r.SourceRanges) == 0 || slices.ContainsFunc(r.SourceRanges, func(p netip.Prefix) bool { return p.Contains(client) })
}

// pick returns the target whose turn it is, among those of the client's IP
// version if there are any.
func (r Route) pick(client netip.Addr, turn int) netip.AddrPort {
	alike := 0
	for _, target := range r.Targets {
		if target.Addr().Is4() == client.Is4() {
			alike++
		}
	}
	if alike == 0 {
		return r.Targets[turn%len(r.Targets)]
	}
	turn %= alike
	return r.Targets[slices.IndexFunc(r.Targets, func(target netip.AddrPort) bool {
		if target.Addr().Is4() == client.Is4() {
			turn--
		}
		return turn < 0
	})]
}

// admit chooses the two ends in the cluster for a client, or refuses it.
func (l *listener) admit(client, server netip.AddrPort) (source, target netip.AddrPort, ok bool) {
	reason := l.objection(client, server)
	if o := l.route.Others; reason == refusal.OtherUserAtAPI && o != nil && o.Admitted() {
		return netip.AddrPortFrom(o.Source, 0), l.route.Targets[0], true
	} else if reason != "" {
		flow := refusal.Flow{Protocol: ports.TCP, Src: client, Dst: server}
		if l.protocol == unix.IPPROTO_UDP {
			flow.Protocol = ports.UDP
		}
		l.refusals.Note(reason, flow)
		return source, target, false
	} else if len(l.route.Targets) == 0 {
		return source, target, false
	}
	target = l.route.pick(client.Addr(), l.turn)
	l.turn++
	return netip.AddrPortFrom(l.policy.Apparent(client.Addr(), target.Addr()), 0), target, true
}

// objection is the rule that keeps a client out, if one does.
func (l *listener) objection(client, server netip.AddrPort) refusal.Reason {
	switch {
	case !l.route.covers(client.Addr()):
		return refusal.SourceRange
	case !l.route.OwnerOnly || l.owners.admits(l.protocol, client, server):
		return ""
	case l.route.API:
		return refusal.OtherUserAtAPI
	}
	return refusal.OtherUser
}
