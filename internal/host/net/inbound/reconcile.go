package inbound

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"kelp/internal/contract/ports"
)

// attempt is what one round makes of a listener.
type attempt struct {
	ports.Listener
	placement
	problem *problem
}

// Reconcile opens and closes listeners to match wanted. A later call tries
// again those that failed.
func (p *Publisher) Reconcile(ctx context.Context, wanted []ports.Listener) []ports.Result {
	var hosts hostAddresses
	attempts, byID := p.reconcile(ctx, wanted)
	results := make([]ports.Result, 0, len(wanted))
	for _, a := range attempts {
		if !a.OnDemand || p.isOpen(a) {
			results = append(results, p.result(a, byID[a.Spare], &hosts))
		}
	}
	return results
}

// reconcile returns an attempt for each of wanted, and by ID those that have a place.
func (p *Publisher) reconcile(ctx context.Context, wanted []ports.Listener) (attempts []*attempt, byID map[string]*attempt) {
	p.floor.Store(uint32(firstUnprivilegedPort()))
	byID = map[string]*attempt{}
	for _, l := range wanted {
		a := &attempt{Listener: l}
		a.Owner = ports.Printable(l.Owner)
		if byID[l.ID] != nil || len(l.ID) > ports.MaxText {
			a.problem = &problem{reason: ports.NotPublishable, what: "its ID is too long, or not unique"}
		} else if len(byID) == ports.MaxListeners {
			a.problem = &problem{reason: ports.NotPublishable, what: fmt.Sprintf("a node publishes at most %d ports", ports.MaxListeners), remedy: "remove some"}
		} else if a.placement, a.problem = p.place(l, *p.settings.Load()); a.problem == nil {
			byID[l.ID] = a
		}
		attempts = append(attempts, a)
	}
	giveWay(attempts)

	p.mu.Lock()
	for id, pub := range p.open {
		if a := byID[id]; a == nil || a.problem != nil || a.Protocol != pub.protocol || !slices.Equal(a.addresses, pub.addresses) {
			p.close(ctx, pub)
			delete(p.open, id)
		}
	}
	p.mu.Unlock()

	others := sync.OnceValue(func() []ports.Held { return p.others(ctx) })
	open := func(a *attempt) {
		if a.problem != nil {
			return
		}
		if address, err := p.ensure(ctx, a); err != nil {
			a.problem = p.explain(err, a.Listener, address, others)
		}
	}
	for _, a := range attempts {
		if !a.OnDemand || p.isOpen(a) {
			open(a)
		}
	}
	for _, a := range attempts {
		if spare := byID[a.Spare]; a.problem != nil && spare != nil && spare.OnDemand {
			open(spare)
		}
	}
	return attempts, byID
}

// giveWay keeps a shifted listener off a port that another has asked for by its number.
func giveWay(attempts []*attempt) {
	var asked []ports.Held
	for _, a := range attempts {
		for _, address := range a.addresses {
			if !a.shifted && !a.OnDemand {
				asked = append(asked, ports.Held{Socket: ports.Socket{Protocol: a.Protocol, Address: address}, Owner: a.Owner})
			}
		}
	}
	for _, a := range attempts {
		for _, address := range a.addresses {
			if !a.shifted || a.problem != nil {
				break
			} else if owner := holder(asked, ports.Socket{Protocol: a.Protocol, Address: address}); owner != "" {
				a.problem = takenWithin(address, owner)
			}
		}
	}
}

func (p *Publisher) isOpen(a *attempt) bool {
	return a != nil && a.problem == nil && p.open[a.ID] != nil
}

// result describes an attempt. Its spare may be nil.
func (p *Publisher) result(a, spare *attempt, hosts *hostAddresses) ports.Result {
	r := ports.Result{ID: a.ID[:min(len(a.ID), ports.MaxText)], Owner: a.Owner, Protocol: ports.Protocol(ports.Printable(string(a.Protocol))), Port: a.Port}
	serving := a
	if a.problem != nil {
		serving = spare
	}
	if p.isOpen(serving) {
		for _, socket := range p.open[serving.ID].listeners {
			r.Addresses = append(r.Addresses, socket.address)
			r.Reachable = append(r.Reachable, hosts.reachable(socket.address.Addr()))
		}
		r.URL = url(serving.Listener, netip.AddrPortFrom(r.Reachable[0], r.Addresses[0].Port()))
	}
	switch {
	case a.problem == nil && a.shifted:
		r.Moved = forbidden(uint16(p.floor.Load()))
	case a.problem == nil:
	case a.problem.within && r.URL != "":
		// LoadBalancers may share a port, so this is no fault.
		r.Moved = a.problem.what
	default:
		r.Addresses, r.Reachable = nil, nil
		r.Reason, r.Problem, r.Remedy = a.problem.reason, a.problem.what, a.problem.remedy
	}
	return r
}

func url(l ports.Listener, address netip.AddrPort) string {
	scheme := l.Scheme
	if scheme == "" {
		scheme = strings.ToLower(string(l.Protocol))
	}
	return scheme + "://" + address.String()
}
