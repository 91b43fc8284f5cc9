package inbound

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/config"
	"kelp/internal/contract/ports"
)

// Publisher keeps the host's listeners as the node wants them. Reconcile, Check
// and Update are for one goroutine, in the host's namespace.
type Publisher struct {
	server   *Server
	settings atomic.Pointer[config.Network]
	api      netip.AddrPort
	others   func(context.Context) []ports.Held

	// mu is held while open changes, and while its sockets are opened.
	mu   sync.Mutex
	open map[string]*published
}

// published is the sockets of one ports.Listener.
type published struct {
	placement
	protocol  ports.Protocol
	owner     string
	listeners []*listener
}

// NewPublisher publishes through server. The API listens at api, and others
// lists the ports of the user's other nodes on this host.
func NewPublisher(server *Server, settings config.Network, api netip.AddrPort, others func(context.Context) []ports.Held) *Publisher {
	p := &Publisher{server: server, api: api, others: others, open: map[string]*published{}}
	p.settings.Store(&settings)
	return p
}

// Held lists the sockets that are open.
func (p *Publisher) Held() (held []ports.Held) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, pub := range p.open {
		for _, l := range pub.listeners {
			held = append(held, ports.Held{Socket: ports.Socket{Protocol: pub.protocol, Address: l.address}, Owner: pub.owner})
		}
	}
	return held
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
		} else if placements[i], problems[i] = place(l, *p.settings.Load(), p.server.policy); problems[i] == nil {
			index[l.ID] = i
		}
	}
	p.mu.Lock()
	for id, pub := range p.open {
		if i, ok := index[id]; !ok || wanted[i].Protocol != pub.protocol || !slices.Equal(placements[i].addresses, pub.addresses) {
			p.close(ctx, pub)
			delete(p.open, id)
		}
	}
	p.mu.Unlock()

	var hosts hostAddresses
	others := sync.OnceValue(func() []ports.Held { return p.others(ctx) })
	results := make([]ports.Result, len(wanted))
	for i, l := range wanted {
		r := &results[i]
		*r = ports.Result{ID: l.ID[:min(len(l.ID), ports.MaxText)], Owner: ports.Printable(l.Owner),
			Protocol: ports.Protocol(ports.Printable(string(l.Protocol))), Port: l.Port}
		if problems[i] == nil {
			if address, err := p.ensure(ctx, l, r, placements[i]); err != nil {
				problems[i] = p.explain(err, r, address, others)
			}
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

// ensure opens a listener's sockets, or says at which address that failed.
func (p *Publisher) ensure(ctx context.Context, asked ports.Listener, r *ports.Result, want placement) (failed netip.AddrPort, _ error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if pub := p.open[r.ID]; pub != nil {
		if !reflect.DeepEqual(pub.route, want.route) {
			for _, l := range pub.listeners {
				l.reroute(want.route)
			}
		}
		pub.placement, pub.owner = want, r.Owner
		return failed, nil
	}
	pub := &published{placement: want, protocol: r.Protocol, owner: r.Owner}
	placed := func() placement {
		now, _ := place(asked, *p.settings.Load(), p.server.policy)
		return now
	}
	for i, address := range want.addresses {
		l, err := p.listen(ctx, r.Protocol, address, want.route, placed)
		if err == nil {
			pub.listeners = append(pub.listeners, l)
		} else if i == 0 || !lacksAddress(err) {
			p.close(ctx, pub)
			return address, err
		}
	}
	p.open[r.ID] = pub
	return failed, nil
}

// listen counts the socket among the flows, since they share the descriptors.
func (p *Publisher) listen(ctx context.Context, protocol ports.Protocol, address netip.AddrPort, route Route, placed func() placement) (*listener, error) {
	if !p.server.pools[0].Take(netip.Addr{}) {
		return nil, unix.EMFILE
	}
	l, err := p.server.listen(ctx, protocol, address, route, placed)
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

func (p *Publisher) explain(err error, r *ports.Result, address netip.AddrPort, others func() []ports.Held) *problem {
	var own, elsewhere string
	if socket := (ports.Socket{Protocol: r.Protocol, Address: address}); errors.Is(err, unix.EADDRINUSE) {
		api := ports.Held{Socket: ports.Socket{Protocol: ports.TCP, Address: p.api}, Owner: "the cluster's API"}
		if own = holder(append(p.Held(), api), socket); own == "" {
			elsewhere = holder(others(), socket)
		}
	}
	return explain(err, r.Port, address, own, elsewhere)
}

// holder names the owner of a held socket that stands in the way of wanted.
func holder(held []ports.Held, wanted ports.Socket) (owner string) {
	for _, h := range held {
		if h.Protocol == wanted.Protocol && overlap(h.Address, wanted.Address) && (owner == "" || h.Owner < owner) {
			owner = h.Owner
		}
	}
	return owner
}

// overlap reports whether two sockets of one protocol share an address.
func overlap(x, y netip.AddrPort) bool {
	a, b := x.Addr(), y.Addr()
	return x.Port() == y.Port() && a.Is4() == b.Is4() && (a == b || a.IsUnspecified() || b.IsUnspecified())
}
