package inbound

import (
	"context"
	"errors"
	"net/netip"
	"reflect"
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
	// floor is the lowest port that the host allowed this user at the last look.
	floor atomic.Uint32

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
	p.floor.Store(uint32(firstUnprivilegedPort()))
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

// place is where these settings put a listener on this host.
func (p *Publisher) place(l ports.Listener, settings config.Network) (placement, *problem) {
	return place(l, settings, p.server.policy, uint16(p.floor.Load()))
}

// ensure opens a listener's sockets, or says at which address that failed.
func (p *Publisher) ensure(ctx context.Context, a *attempt) (failed netip.AddrPort, _ error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	asked, want := a.Listener, a.placement
	if pub := p.open[asked.ID]; pub != nil {
		if !reflect.DeepEqual(pub.route, want.route) {
			for _, l := range pub.listeners {
				l.reroute(want.route)
			}
		}
		pub.placement, pub.owner = want, asked.Owner
		return failed, nil
	}
	pub := &published{placement: want, protocol: asked.Protocol, owner: asked.Owner}
	placed := func() placement {
		now, _ := p.place(asked, *p.settings.Load())
		return now
	}
	for i, address := range want.addresses {
		l, err := p.listen(ctx, asked.Protocol, address, want.route, placed)
		if err == nil {
			pub.listeners = append(pub.listeners, l)
		} else if i == 0 || !lacksAddress(err) {
			p.close(ctx, pub)
			return address, err
		}
	}
	p.open[asked.ID] = pub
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

func (p *Publisher) explain(err error, l ports.Listener, address netip.AddrPort, others func() []ports.Held) *problem {
	var own, elsewhere string
	if socket := (ports.Socket{Protocol: l.Protocol, Address: address}); errors.Is(err, unix.EADDRINUSE) {
		api := ports.Held{Socket: ports.Socket{Protocol: ports.TCP, Address: p.api}, Owner: "the cluster's API"}
		if own = holder(append(p.Held(), api), socket); own == "" {
			elsewhere = holder(others(), socket)
		}
	}
	return explain(err, l.Port, address, own, elsewhere)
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
