// Package outbound carries a node's outgoing TCP, UDP and ping over the host's
// own sockets. Each flow ends at a transparent socket in the gateway and goes on
// from an ordinary one on the host, and a failure there comes back as the packet
// that a real network would send.
package outbound

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/ports"
	"kelp/internal/host/net/access"
	"kelp/internal/host/net/direct"
	"kelp/internal/host/net/packet"
	"kelp/internal/host/net/poll"
	"kelp/internal/host/net/quota"
	"kelp/internal/host/net/refusal"
	"kelp/internal/host/net/relay"
	"kelp/internal/host/net/sock"
	"kelp/internal/host/net/transit"
	"kelp/internal/sys/netns"
)

// Config is what egress needs.
type Config struct {
	Spec    transit.Spec
	Gateway *netns.Thread
	// Intercept says that the gateway hands over all traffic. Otherwise another
	// driver carries it, and only what is for the host's loopback comes here.
	Intercept bool
	Policy    *access.Policy
	// Closed reports whether dst is a port of the host itself that is not open to the cluster.
	Closed   func(_ ports.Protocol, dst netip.AddrPort) bool
	Refusals *refusal.Log
	Flows    *quota.Pool
	Bulk     *relay.Bulk
	// Direct is set if pods may have direct sockets.
	Direct *direct.Pods
}

// Proxy carries the flows.
type Proxy struct {
	tcp  *tcp
	udp  *udp
	ping *ping
}

// Start sets up egress on two loops, which must not be running yet and must
// then run in the host's namespace.
func Start(c Config, streams, datagrams *poll.Loop) (*Proxy, error) {
	var p Proxy
	err := c.Gateway.Do(func() (err error) {
		if p.tcp, err = startTCP(c, streams); err != nil {
			return err
		}
		if p.udp, err = startUDP(c, datagrams); err != nil {
			return err
		}
		p.ping, err = startPing(c, datagrams)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("open the gateway's sockets: %w", err)
	}
	return &p, nil
}

// UpdateInlets listens for the ports of the host's loopback that the policy now has.
func (p *Proxy) UpdateInlets(ctx context.Context) error {
	for _, in := range []*inlets{p.tcp.inlets, p.udp.inlets} {
		if err := in.loop.Do(ctx, func() error { return in.Gateway.Do(in.update) }); err != nil {
			return fmt.Errorf("open the gateway's sockets: %w", err)
		}
	}
	return nil
}

// EndDenied ends the flows that the rules no longer allow.
func (p *Proxy) EndDenied(ctx context.Context) error {
	return errors.Join(
		p.tcp.loop.Do(ctx, func() error {
			for key, d := range p.tcp.dials {
				if _, err := d.admit(ports.TCP, key); err != nil {
					d.abandon()
					d.refuse(&d.syn, err)
				}
			}
			return nil
		}),
		p.tcp.streams.ResetDenied(ctx),
		p.udp.loop.Do(ctx, func() error {
			p.udp.flows.CloseIf(func(f *udpFlow) bool { return !p.udp.allows(ports.UDP, f.Key) })
			p.ping.flows.CloseIf(func(f *relay.Flow[int]) bool { return !p.ping.Policy.Allows(f.Key.Dst.Addr()) })
			return nil
		}),
	)
}

// allows is admit for a flow that is open.
func (c *Config) allows(protocol ports.Protocol, key relay.Key) bool {
	_, err := c.admit(protocol, key)
	return err == nil
}

// handles reports whether a flow is the agent's to carry or refuse.
func (c *Config) handles(src, dst netip.Addr) bool {
	return c.Policy.Inside(src) && (c.Intercept || dst == c.Policy.Family(dst).Host())
}

// recheckAfter is how long a flow is taken to stay allowed. The host may gain the
// address that a UDP flow, or a connect that gets no answer, is sending to.
const recheckAfter = 100 * time.Millisecond

// admit returns what the host dials for a flow, or the error that the pod gets.
// The host and the gateway's own addresses are hosts with closed ports.
func (c *Config) admit(protocol ports.Protocol, key relay.Key) (target netip.AddrPort, _ error) {
	target, allowed := c.Policy.Resolve(key.Dst)
	flow, dst := refusal.Flow{Protocol: protocol, Src: key.Src, Dst: key.Dst}, key.Dst.Addr()
	switch f := c.Policy.Family(dst); {
	case allowed && (dst == f.Host() || !c.Closed(protocol, key.Dst)):
		return target, nil
	case allowed:
		c.Refusals.Note(refusal.HostAddress, flow)
	case dst == f.Host():
		c.Refusals.Note(refusal.HostLoopback, flow)
	case dst != f.Gateway():
		if rule := c.Policy.Match(dst); !rule.Allow && !rule.Fixed {
			c.Refusals.Note(refusal.DeniedRange, flow)
		}
		return target, unix.EACCES
	}
	return target, unix.ECONNREFUSED
}

// injector sends whole IP packets from the gateway.
type injector struct {
	policy *access.Policy
	v4, v6 int
	buffer []byte
}

func newInjector(c Config, options ...sock.Option) (in *injector, err error) {
	in = &injector{policy: c.Policy, v6: -1, buffer: make([]byte, 0, 256)}
	spec := sock.Spec{Type: unix.SOCK_RAW, Protocol: unix.IPPROTO_RAW, Options: options}
	if in.v4, err = spec.New(false); err == nil && c.Spec.IPv6 {
		in.v6, err = spec.New(true)
	}
	return in, err
}

// send may lose the packet, as any link may; the pod then asks again.
func (in *injector) send(p []byte, to netip.Addr) {
	fd := in.v4
	if to.Is6() {
		fd = in.v6
	}
	_ = sock.SendTo(fd, p, to)
}

// unreachable tells the sender of the quoted packet of err, if ICMP can say it.
func (in *injector) unreachable(q packet.Quote, err error) {
	if why, ok := failure(err); ok && !q.Dst.IsMulticast() {
		in.send(q.AppendUnreachable(in.buffer, in.policy.Family(q.Src).Gateway(), why), q.Src)
	}
}

func failure(err error) (_ packet.Failure, ok bool) {
	switch err {
	case unix.ECONNREFUSED:
		return packet.NoPort, true
	case unix.ENETUNREACH, unix.ENETDOWN, unix.EAFNOSUPPORT, unix.EADDRNOTAVAIL:
		return packet.NoRoute, true
	case unix.EHOSTUNREACH, unix.EHOSTDOWN, unix.ENONET:
		return packet.NoHost, true
	case unix.EACCES, unix.EPERM:
		return packet.Prohibited, true
	}
	return 0, false
}
