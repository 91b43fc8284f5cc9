package agent

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go4.org/netipx"
	"golang.org/x/time/rate"

	"kelp/internal/contract/ports"
	"kelp/internal/host/net/access"
	"kelp/internal/host/net/hostaddr"
	"kelp/internal/host/net/refusal"
	"kelp/internal/host/net/transit"
	"kelp/internal/sys/netns"
)

// hostGuard closes the host's own addresses to the cluster, but for the ports
// that are published or allowed. Where the gateway's rules do the refusing, it
// also keeps their denied ranges.
type hostGuard struct {
	spec     transit.Spec
	policy   *access.Policy
	own      *hostaddr.Checker
	refusals *refusal.Log
	// rules is a thread in the gateway, if its rules do the refusing.
	rules *netns.Thread

	// mu orders the changes of closed and open.
	mu sync.Mutex
	// closed are the host's addresses as the rules have them.
	closed   *netipx.IPSet
	bySource map[portSource][]ports.Socket
	open     atomic.Pointer[map[ports.Socket]bool]
}

// A portSource is why some ports are open.
type portSource int

const (
	fromSettings portSource = iota
	fromNode
	fromSiblings
)

func (a *agent) guardHost(ctx context.Context, policy *access.Policy) (g *hostGuard, err error) {
	g = &hostGuard{spec: a.Spec, policy: policy, refusals: &a.refusals, bySource: map[portSource][]ports.Socket{}}
	g.open.Store(&map[ports.Socket]bool{})
	if g.own, err = hostaddr.NewChecker(); err != nil {
		return nil, err
	}
	if a.Intercept {
		return g, g.update(a.openBySettings())
	}
	if g.rules, err = netns.Join(a.files.Gateway); err != nil {
		return nil, err
	}
	changed, err := hostaddr.Watch(ctx)
	if err != nil {
		return nil, err
	}
	if err := g.update(a.openBySettings()); err != nil {
		return nil, err
	}
	a.group.Go(func() error { return g.followAddresses(ctx, changed) })
	return g, nil
}

// update acts on the policy as it is now, and on the ports that the settings open.
func (g *hostGuard) update(open []ports.Socket) error {
	if g.rules != nil {
		denied, err := g.policy.Denied()
		if err != nil {
			return err
		}
		if err := errors.Join(g.rules.Do(func() error { return g.spec.DenyRanges(denied) }), g.closeAddresses()); err != nil {
			return err
		}
	}
	return g.setOpen(fromSettings, open)
}

// endDenied ends the flows that the gateway's rules have let through, and now would not.
func (g *hostGuard) endDenied() error {
	if g.rules == nil {
		return nil
	}
	return g.rules.Do(func() error {
		return g.spec.EndFlows(func(f refusal.Flow) bool {
			rule := g.policy.Match(f.Dst.Addr())
			return g.policy.Inside(f.Src.Addr()) && !rule.Fixed && (!rule.Allow || g.Closes(f.Protocol, f.Dst))
		})
	})
}

func (o Options) openBySettings() (open []ports.Socket) {
	everywhere := func(protocol ports.Protocol, port uint16) {
		for _, a := range []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()} {
			open = append(open, ports.Socket{Protocol: protocol, Address: netip.AddrPortFrom(a, port)})
		}
	}
	for _, port := range o.Settings.Config.Network.HostLoopbackPorts {
		everywhere(ports.TCP, port)
		everywhere(ports.UDP, port)
	}
	if o.JoinAddress.IsValid() {
		open = append(open, ports.Socket{Protocol: ports.TCP, Address: o.JoinAddress})
	}
	if o.Mixed != nil {
		// Another of the cluster's nodes may be at another address of this host.
		everywhere(ports.UDP, o.Mixed.VXLANPort)
	}
	return open
}

// Closes reports whether dst is a port of the host that the cluster may not reach.
func (g *hostGuard) Closes(protocol ports.Protocol, dst netip.AddrPort) bool {
	open, everywhere := *g.open.Load(), netip.PrefixFrom(dst.Addr(), 0).Masked().Addr()
	return !open[ports.Socket{Protocol: protocol, Address: dst}] &&
		!open[ports.Socket{Protocol: protocol, Address: netip.AddrPortFrom(everywhere, dst.Port())}] &&
		!slices.Contains(g.policy.OpenAddresses(), dst.Addr()) && g.own.Has(dst.Addr())
}

func (g *hostGuard) setOpen(source portSource, sockets []ports.Socket) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.bySource[source] = sockets
	open := map[ports.Socket]bool{}
	for _, list := range g.bySource {
		for _, socket := range list {
			if !socket.Address.Addr().IsLoopback() {
				open[socket] = true
			}
		}
	}
	// The first call also clears what an earlier agent has left in the rules.
	if g.rules != nil && (source == fromSettings || !maps.Equal(open, *g.open.Load())) {
		if err := g.rules.Do(func() error { return g.spec.OpenPorts(slices.Collect(maps.Keys(open))) }); err != nil {
			return err
		}
	}
	g.open.Store(&open)
	return nil
}

// publish is setOpen for the ports that change.
func (g *hostGuard) publish(source portSource, held []ports.Held) {
	var sockets []ports.Socket
	for _, h := range held {
		sockets = append(sockets, h.Socket)
	}
	if err := g.setOpen(source, sockets); err != nil {
		slog.Warn("pods may not reach the published ports at the host's addresses", "error", err)
	}
}

// closeAddresses brings the host's addresses in the rules up to date.
func (g *hostGuard) closeAddresses() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	all, err := hostaddr.All()
	if err != nil {
		return err
	}
	var builder netipx.IPSetBuilder
	builder.AddSet(all)
	for _, a := range g.policy.OpenAddresses() {
		builder.Remove(a)
	}
	closed, err := builder.IPSet()
	if err != nil || g.closed != nil && closed.Equal(g.closed) {
		return err
	}
	if err := g.rules.Do(func() error { return g.spec.CloseAddresses(closed) }); err != nil {
		return err
	}
	g.closed = closed
	return nil
}

func (g *hostGuard) followAddresses(ctx context.Context, changed <-chan struct{}) (err error) {
	// A router's routes may never come to rest.
	for pace := rate.NewLimiter(rate.Every(100*time.Millisecond), 20); err == nil && pace.Wait(ctx) == nil; {
		select {
		case <-ctx.Done():
		case <-changed:
			err = g.closeAddresses()
		}
	}
	return err
}

// collectRefusals counts and logs what the gateway's rules have refused.
func (g *hostGuard) collectRefusals() {
	if g.rules == nil {
		return
	}
	var flows []refusal.Flow
	if err := g.rules.Do(func() (err error) {
		flows, err = g.spec.TakeRefused()
		return err
	}); err != nil {
		slog.Warn("cannot read what the gateway has refused", "error", err)
	}
	for _, f := range flows {
		if g.policy.Allows(f.Dst.Addr()) {
			g.refusals.Note(refusal.HostAddress, f)
		} else {
			g.refusals.Note(refusal.DeniedRange, f)
		}
	}
}
