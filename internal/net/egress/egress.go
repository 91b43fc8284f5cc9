// Package egress carries a node's outgoing TCP, UDP and ping over the host's
// own sockets. Each flow ends at a transparent socket in the gateway and goes on
// from an ordinary one on the host, and a failure there comes back as the packet
// that a real network would send.
package egress

import (
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"kelp/internal/net/gateway"
	"kelp/internal/net/netns"
	"kelp/internal/net/packet"
	"kelp/internal/net/poll"
	"kelp/internal/net/quota"
	"kelp/internal/net/reach"
	"kelp/internal/net/relay"
	"kelp/internal/net/sock"
)

// Config is what egress needs.
type Config struct {
	Spec    gateway.Spec
	Gateway *netns.Thread
	// Intercept says that the gateway hands over all traffic. Otherwise another
	// driver carries it, and only what is for the host's loopback comes here.
	Intercept bool
	Policy    *reach.Policy
	Flows     *quota.Pool
	Bulk      *relay.Bulk
}

// Start sets up egress on two loops, which must not be running yet and must
// then run in the host's namespace.
func Start(c Config, streams, datagrams *poll.Loop) error {
	err := c.Gateway.Do(func() error {
		if err := startTCP(c, streams); err != nil {
			return err
		}
		return errors.Join(startUDP(c, datagrams), startPing(c, datagrams))
	})
	if err != nil {
		return fmt.Errorf("open the gateway's sockets: %w", err)
	}
	return nil
}

// inlets are the addresses in the gateway at which flows arrive.
func (c Config) inlets() []netip.AddrPort {
	var list []netip.AddrPort
	for _, f := range c.Spec.Families() {
		if c.Intercept {
			list = append(list, netip.AddrPortFrom(reach.Loopback(f.Host()), gateway.ProxyPort))
			continue
		}
		for _, port := range c.Policy.HostPorts() {
			list = append(list, netip.AddrPortFrom(f.Host(), port))
		}
	}
	return list
}

// handles reports whether a flow is the agent's to carry or refuse.
func (c Config) handles(src, dst netip.Addr) bool {
	return c.Policy.Inside(src) && (c.Intercept || dst == c.Policy.Family(dst).Host())
}

// denial is the error for a flow to dst that the policy does not allow. The
// gateway's own addresses are hosts with closed ports.
func (c Config) denial(dst netip.Addr) error {
	if f := c.Policy.Family(dst); dst == f.Host() || dst == f.Gateway() {
		return unix.ECONNREFUSED
	}
	return unix.EACCES
}

// injector sends whole IP packets from the gateway.
type injector struct {
	policy *reach.Policy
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
