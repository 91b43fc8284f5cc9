package inbound

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/config"
	"kelp/internal/contract/ports"
)

// Check tries the sockets that the settings next would need: those of the ports
// that are open, and those of new mappings. wanted is the node's latest request.
// A port that the cluster holds itself may be about to move, so only Update can
// tell of that; cluster lists those of its other nodes.
func (p *Publisher) Check(ctx context.Context, next config.Network, wanted []ports.Listener, cluster func() []ports.Held) error {
	now := p.settings.Load()
	if a := next.PublishAddress; a.IsValid() && a != now.PublishAddress && !a.IsUnspecified() {
		if err := try(ports.Socket{Protocol: ports.UDP, Address: netip.AddrPortFrom(a, 0)}); err != nil {
			return explain(err, 0, netip.AddrPortFrom(a, 0), "", "").at("network.publishAddress")
		}
	}
	needed := p.staying(wanted, next)
	for _, m := range next.PortMappings {
		for _, protocol := range []ports.Protocol{ports.TCP, ports.UDP} {
			if port := next.HostPort(string(protocol), m.Port); port != now.HostPort(string(protocol), m.Port) && port == m.HostPort {
				needed = append(needed, ports.Listener{Protocol: protocol, Port: m.Port})
			}
		}
	}
	held := sync.OnceValue(func() []ports.Held { return append(p.Held(), cluster()...) })
	for _, l := range needed {
		placed, _ := p.place(l, next)
		for i, address := range placed.addresses {
			socket := ports.Socket{Protocol: l.Protocol, Address: address}
			err := try(socket)
			if err == nil || i > 0 && lacksAddress(err) || errors.Is(err, unix.EADDRINUSE) && holder(held(), socket) != "" {
				continue
			}
			return p.explain(err, l, address, func() []ports.Held { return p.others(ctx) }).at(cause(l, now, &next))
		}
	}
	return nil
}

// Update moves the listeners to where the settings next put them. It fails if a
// port that was open cannot be opened there. The settings are in force either way.
func (p *Publisher) Update(ctx context.Context, next config.Network, wanted []ports.Listener) error {
	staying := p.staying(wanted, next)
	before := p.settings.Swap(&next)
	_, byID := p.reconcile(ctx, wanted)
	for _, l := range staying {
		// It is no failure to close a port whose hostIP is no longer published, or for a shifted one to give way.
		if a := byID[l.ID]; a != nil && a.problem != nil && (!a.shifted || !a.problem.within) {
			return a.problem.at(cause(l, before, &next))
		}
	}
	return nil
}

// EndDenied ends the connections that the settings no longer allow. Those of UDP
// end with their listeners.
func (p *Publisher) EndDenied(ctx context.Context) error { return p.server.streams.ResetDenied(ctx) }

// staying returns those of wanted that are open, and that the settings next do not
// mean to close. To map a shifted port to itself means that.
func (p *Publisher) staying(wanted []ports.Listener, next config.Network) []ports.Listener {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(wanted), func(l ports.Listener) bool {
		pub, i := p.open[l.ID], next.Mapping(string(l.Protocol), l.Port)
		return pub == nil || pub.shifted && i >= 0 && next.PortMappings[i].HostPort == l.Port
	})
}

// try opens a socket, and closes it again.
func try(s ports.Socket) error {
	fd, err := hostSocket(s.Protocol).Listen(s.Address)
	if err == nil {
		unix.Close(fd)
	}
	return err
}

// cause names the field that moves a listener.
func cause(l ports.Listener, before, next *config.Network) string {
	port := next.HostPort(string(l.Protocol), l.Port)
	if port == before.HostPort(string(l.Protocol), l.Port) && before.PublishAddress != next.PublishAddress {
		return "network.publishAddress"
	}
	if i := next.Mapping(string(l.Protocol), l.Port); i >= 0 {
		return fmt.Sprintf("network.portMappings[%d]", i)
	}
	return "network.portMappings"
}

// at blames a field for the problem.
func (p problem) at(field string) error {
	if p.remedy != "" {
		p.what += "; " + p.remedy
	}
	return &config.FieldError{Path: field, Problem: p.what}
}
