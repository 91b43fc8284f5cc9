package outbound

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"kelp/internal/host/net/packet"
	"kelp/internal/host/net/poll"
	"kelp/internal/host/net/relay"
	"kelp/internal/host/net/sock"
)

// ping carries echo requests over the host's ping sockets. Where the host
// allows none, a pod is told that ping is prohibited.
type ping struct {
	Config
	loop   *poll.Loop
	batch  *relay.Batch
	toNode *injector
	// flows are keyed with the echo's ID as the source port.
	flows *relay.Flows[int]
}

func icmp(kind int, v6 bool, options ...sock.Option) sock.Spec {
	if v6 {
		return sock.Spec{Type: kind, Protocol: unix.IPPROTO_ICMPV6, Options: options}
	}
	return sock.Spec{Type: kind, Protocol: unix.IPPROTO_ICMP, Options: options}
}

// HostAllowsPing reports whether this user may make ping sockets.
func HostAllowsPing() bool {
	fd, err := icmp(unix.SOCK_DGRAM, false).New(false)
	if err == nil {
		unix.Close(fd)
	}
	return err == nil
}

func startPing(c Config, loop *poll.Loop) (_ *ping, err error) {
	p := &ping{Config: c, loop: loop, batch: relay.NewBatch(loop), flows: relay.NewFlows(loop, c.Flows, loop.Drop)}
	if p.toNode, err = newInjector(c); err != nil {
		return nil, err
	}
	for _, f := range c.Spec.Families() {
		v6 := f.Gateway().Is6()
		raw, err := icmp(unix.SOCK_RAW, v6, sock.Transparent, sock.IP(unix.IP_PKTINFO, unix.IPV6_RECVPKTINFO)).New(v6)
		if err != nil {
			return nil, err
		}
		if err := loop.Add(raw, unix.EPOLLIN, poll.Func(func(uint32) { p.readRequests(raw) })); err != nil {
			return nil, err
		}
	}
	return p, nil
}

func (p *ping) readRequests(raw int) {
	n, _ := p.batch.Read(raw)
	for i := range n {
		src, dst := p.batch.Source(i).Addr(), p.batch.Destination(i).Addr()
		echo, ok := packet.ParseEchoRequest(p.batch.Data(i), src)
		if !ok || !p.Policy.Inside(src) {
			continue
		}
		if f := p.Policy.Family(dst); dst == f.Gateway() || dst == f.Host() {
			reply(raw, echo, dst, src, echo.ID())
		} else if err := p.send(raw, echo, src, dst); err != nil {
			p.toNode.unreachable(echo.Quote(src, dst, echo.ID()), err)
		}
	}
}

func (p *ping) send(raw int, echo packet.Echo, src, dst netip.Addr) (err error) {
	if !p.Intercept || !p.Policy.Allows(dst) {
		return unix.EACCES
	}
	key := relay.Key{Src: netip.AddrPortFrom(src, echo.ID()), Dst: netip.AddrPortFrom(dst, 0)}
	f := p.flows.Get(key)
	if f == nil {
		f, err = p.flows.Open(key, func(f *relay.Flow[int]) (err error) {
			// The socket is not connected, so it follows the host's address.
			if f.Value, err = icmp(unix.SOCK_DGRAM, dst.Is6(), sock.Errors).New(dst.Is6()); err != nil {
				return err
			}
			return p.loop.Add(f.Value, unix.EPOLLIN, poll.Func(func(events uint32) { p.readReplies(raw, f, events) }))
		})
		if f == nil {
			return err
		}
	}
	f.Touch()
	return sock.SendTo(f.Value, echo, dst)
}

func (p *ping) readReplies(raw int, f *relay.Flow[int], events uint32) {
	pod, id, peer := f.Key.Src.Addr(), f.Key.Src.Port(), f.Key.Dst.Addr()
	if events&unix.EPOLLERR != 0 {
		var request [8]byte
		n, err := sock.NextError(f.Value, request[:])
		p.toNode.unreachable(packet.Echo(request[:n]).Quote(pod, peer, id), err)
	}
	n, _ := p.batch.Read(f.Value)
	for i := range n {
		if p.batch.Source(i).Addr() == peer {
			reply(raw, p.batch.Data(i), peer, pod, id)
		}
	}
}

func reply(raw int, echo packet.Echo, src, dst netip.Addr, id uint16) {
	if !echo.MakeReply(src, dst, id) {
		return
	}
	// A reply that cannot be sent is a lost packet, which ping reports.
	if src.Is4() {
		_ = unix.Sendmsg(raw, echo, unix.PktInfo4(&unix.Inet4Pktinfo{Spec_dst: src.As4()}), &unix.SockaddrInet4{Addr: dst.As4()}, 0)
	} else {
		_ = unix.Sendmsg(raw, echo, unix.PktInfo6(&unix.Inet6Pktinfo{Addr: src.As16()}), &unix.SockaddrInet6{Addr: dst.As16()}, 0)
	}
}
