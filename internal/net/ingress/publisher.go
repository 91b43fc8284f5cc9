package ingress

import (
	"context"
	"fmt"
	"net/netip"
	"reflect"
	"slices"

	"golang.org/x/sys/unix"

	"kelp/internal/config"
	"kelp/internal/net/ports"
)

// Publisher keeps the host's listeners as the node wants them. It is for one
// goroutine, in the host's namespace.
type Publisher struct {
	server   *Server
	settings config.Network
	api      netip.AddrPort
	open     map[string]*published
}

// published is the sockets of one ports.Listener.
type published struct {
	placement
	protocol  ports.Protocol
	owner     string
	listeners []*listener
}

// NewPublisher publishes through server. The API listens at api.
func NewPublisher(server *Server, settings config.Network, api netip.AddrPort) *Publisher {
	return &Publisher{server, settings, api, map[string]*published{}}
}

// Reconcile opens and closes listeners to match wanted. A later call tries
// again those that failed.
func (p *Publisher) Reconcile(ctx context.Context, wanted []ports.Listener) []ports.Result {
	placements, problems := make([]placement, len(wanted)), make([]*problem, len(wanted))
	index := map[string]int{}
	for i, l := range wanted {
		if _, twice := index[l.ID]; twice || len(l.ID) > ports.MaxText {
			problems[i] = &problem{reason: ports.NotPublishable, what: "its ID is too long, or not unique"}
		} else if len(index) == ports.MaxListeners {
			problems[i] = &problem{ports.NotPublishable, fmt.Sprintf("a node publishes at most %d ports", ports.MaxListeners), "remove some"}
		} else if placements[i], problems[i] = place(l, p.settings, p.server.policy); problems[i] == nil {
			index[l.ID] = i
		}
	}
	for id, pub := range p.open {
		if i, ok := index[id]; !ok || wanted[i].Protocol != pub.protocol || !slices.Equal(placements[i].addresses, pub.addresses) {
			p.close(ctx, pub)
			delete(p.open, id)
		}
	}

	var hosts hostAddresses
	results := make([]ports.Result, len(wanted))
	for i, l := range wanted {
		r := &results[i]
		*r = ports.Result{ID: l.ID[:min(len(l.ID), ports.MaxText)], Owner: ports.Printable(l.Owner),
			Protocol: ports.Protocol(ports.Printable(string(l.Protocol))), Port: l.Port}
		if problems[i] == nil {
			problems[i] = p.ensure(ctx, r, placements[i])
		}
		if failed := problems[i]; failed != nil {
			r.Reason, r.Problem, r.Remedy = failed.reason, failed.what, failed.remedy
			continue
		}
		for _, socket := range p.open[l.ID].listeners {
			r.Addresses = append(r.Addresses, socket.address)
			r.Reachable = append(r.Reachable, hosts.reachable(socket.address.Addr()))
		}
	}
	return results
}

func (p *Publisher) ensure(ctx context.Context, r *ports.Result, want placement) *problem {
	if pub := p.open[r.ID]; pub != nil {
		if !reflect.DeepEqual(pub.route, want.route) {
			for _, l := range pub.listeners {
				l.reroute(want.route)
			}
		}
		pub.placement, pub.owner = want, r.Owner
		return nil
	}
	pub := &published{placement: want, protocol: r.Protocol, owner: r.Owner}
	for i, address := range want.addresses {
		l, err := p.listen(ctx, r.Protocol, address, want.route)
		if err == nil {
			pub.listeners = append(pub.listeners, l)
		} else if i == 0 || !lacksAddress(err) {
			p.close(ctx, pub)
			return explain(err, r.Port, address, p.holder(r.Protocol, address))
		}
	}
	p.open[r.ID] = pub
	return nil
}

// listen counts the socket among the flows, since they share the descriptors.
func (p *Publisher) listen(ctx context.Context, protocol ports.Protocol, address netip.AddrPort, route Route) (*listener, error) {
	if !p.server.pools[0].Take(netip.Addr{}) {
		return nil, unix.EMFILE
	}
	l, err := p.server.listen(ctx, protocol, address, route)
	if err != nil {
		p.server.pools[0].Return(netip.Addr{})
	}
	return l, err
}

func (p *Publisher) close(ctx context.Context, pub *published) {
	for _, l := range pub.listeners {
		l.close(ctx)
		p.server.pools[0].Return(netip.Addr{})
	}
}

// holder names the listener of ours that stands in the way of address.
func (p *Publisher) holder(protocol ports.Protocol, address netip.AddrPort) string {
	clashes := func(other netip.AddrPort) bool {
		a, b := address.Addr(), other.Addr()
		return other.Port() == address.Port() && a.Is4() == b.Is4() && (a == b || a.IsUnspecified() || b.IsUnspecified())
	}
	if protocol == ports.TCP && clashes(p.api) {
		return "the cluster's API"
	}
	var owners []string
	for _, pub := range p.open {
		if pub.protocol == protocol && slices.ContainsFunc(pub.addresses, clashes) {
			owners = append(owners, pub.owner)
		}
	}
	if len(owners) == 0 {
		return ""
	}
	return slices.Min(owners)
}
