package outbound

import (
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/ports"
	"kelp/internal/host/net/packet"
	"kelp/internal/host/net/poll"
	"kelp/internal/host/net/relay"
	"kelp/internal/host/net/sock"
)

// inletTurn is how many batches are read from an inlet at once. Emptying it
// keeps a flow's first datagrams ahead of those that reach its own socket.
const inletTurn = 64

var (
	hostUDP    = relay.UDP(sock.Errors)
	gatewayUDP = relay.UDP(sock.Transparent, sock.ReuseAddr)
)

// udp gives each flow a connected socket on each side. Only a flow's first
// datagrams come through an inlet.
type udp struct {
	Config
	loop   *poll.Loop
	inlets *inlets
	batch  *relay.Batch
	toNode *injector
	flows  *relay.Flows[udpSockets]
}

type udpSockets struct {
	inner, outer relay.Outlet
	// checked is when the flow was last found to be allowed.
	checked time.Time
}

type udpFlow = relay.Flow[udpSockets]

func startUDP(c Config, loop *poll.Loop) (_ *udp, err error) {
	u := &udp{Config: c, loop: loop, batch: relay.NewBatch(loop)}
	u.flows = relay.NewFlows(loop, c.Flows, func(s udpSockets) {
		loop.Drop(s.inner.FD)
		loop.Drop(s.outer.FD)
	})
	if u.toNode, err = newInjector(c); err != nil {
		return nil, err
	}
	u.inlets, err = openInlets(c, loop, relay.UDP(sock.Transparent, sock.ReuseAddr, sock.Destinations), u.readInlet)
	return u, err
}

func (u *udp) readInlet(fd int) {
	for range inletTurn {
		n, _ := u.batch.Read(fd)
		if u.batch.Runs(n, u.route); n < relay.BatchSize {
			return
		}
	}
}

func (u *udp) route(src, dst netip.AddrPort, first, end int) {
	key := relay.Key{Src: src, Dst: dst}
	f := u.flows.Get(key)
	if f == nil {
		if !u.handles(src.Addr(), dst.Addr()) {
			return
		}
		target, err := u.admit(ports.UDP, key)
		if err == nil {
			f, err = u.flows.Open(key, func(f *udpFlow) error { return u.open(f, target) })
		}
		if f == nil {
			u.toNode.unreachable(packet.QuoteUDP(src, dst), err)
			return
		}
	}
	u.send(f, first, end)
}

func (u *udp) open(f *udpFlow, target netip.AddrPort) error {
	outer, err := hostUDP.Dial(netip.AddrPort{}, target)
	if err == nil {
		err = u.loop.Add(outer, unix.EPOLLIN, poll.Func(func(events uint32) { u.readOuter(f, events) }))
	}
	if err != nil {
		return err
	}
	var inner int
	err = u.Gateway.Do(func() (err error) {
		inner, err = gatewayUDP.Dial(f.Key.Dst, f.Key.Src)
		return err
	})
	if err == nil {
		err = u.loop.Add(inner, unix.EPOLLIN, poll.Func(func(uint32) { u.readInner(f) }))
	}
	if err != nil {
		u.loop.Drop(outer)
		return err
	}
	f.Value.inner.FD, f.Value.outer.FD, f.Value.checked = inner, outer, u.loop.Now()
	return nil
}

func (u *udp) readInner(f *udpFlow) {
	n, err := u.batch.Read(f.Value.inner.FD)
	if err == unix.ECONNREFUSED {
		f.Close() // The pod has closed its socket, and now the peer can learn of it.
		return
	}
	// Between its bind and its connect, the socket may have caught another flow's.
	u.batch.Runs(n, func(src, _ netip.AddrPort, first, end int) {
		if src == f.Key.Src {
			u.send(f, first, end)
		}
	})
}

func (u *udp) send(f *udpFlow, first, end int) {
	if now := u.loop.Now(); now.Sub(f.Value.checked) > recheckAfter {
		if _, err := u.admit(ports.UDP, f.Key); err != nil {
			u.toNode.unreachable(packet.QuoteUDP(f.Key.Src, f.Key.Dst), err)
			u.closeSoon(f)
			return
		}
		f.Value.checked = now
	}
	f.Touch()
	err := u.batch.Write(&f.Value.outer, first, end)
	if err == unix.ENETUNREACH || err == unix.EINVAL {
		// The host has lost the route or the address that the socket was bound to.
		// The next datagram opens a flow on the network as it is now.
		u.closeSoon(f)
	}
}

// closeSoon ends a flow once the batch in hand, which may have more for it, is done.
func (u *udp) closeSoon(f *udpFlow) {
	u.loop.Post(func() {
		if u.flows.Get(f.Key) == f {
			f.Close()
		}
	})
}

func (u *udp) readOuter(f *udpFlow, events uint32) {
	if events&unix.EPOLLERR != 0 {
		_, err := sock.NextError(f.Value.outer.FD, nil)
		u.toNode.unreachable(packet.QuoteUDP(f.Key.Src, f.Key.Dst), err)
	}
	if n, _ := u.batch.Read(f.Value.outer.FD); n > 0 {
		f.Touch()
		if u.batch.Write(&f.Value.inner, 0, n) == unix.ECONNREFUSED {
			f.Close()
		}
	}
}
