package inbound

import (
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"kelp/internal/host/net/poll"
	"kelp/internal/host/net/relay"
	"kelp/internal/host/net/sock"
)

// ownerRecheck is how long a client's port is taken to keep its owner. Nothing
// says when a datagram socket closes, and another user may then bind its port.
const ownerRecheck = 100 * time.Millisecond

var gatewayUDP = relay.UDP(sock.Transparent)

type udpSockets struct {
	listener     *listener
	target       netip.AddrPort
	inner, outer relay.Outlet
	checked      time.Time
}

type udpFlow = relay.Flow[udpSockets]

func (l *listener) receive(uint32) {
	n, _ := l.batch.Read(l.fd)
	l.batch.Runs(n, func(client, server netip.AddrPort, first, end int) {
		key := relay.Key{Src: client, Dst: server}
		f := l.flows.Get(key)
		if f == nil {
			f = l.open(key)
		}
		if f != nil {
			l.pass(f, &f.Value.inner, first, end)
		}
	})
}

// open returns nil for a client whose datagrams are to be dropped.
func (l *listener) open(key relay.Key) *udpFlow {
	source, target, ok := l.admit(key.Src, key.Dst)
	if !ok {
		return nil
	}
	f, _ := l.flows.Open(key, func(f *udpFlow) error {
		inner, err := gatewayUDP.Dial(source, target)
		if err != nil {
			return err
		}
		f.Value = udpSockets{listener: l, target: target, checked: l.loop.Now(),
			inner: relay.Outlet{FD: inner}, outer: relay.Outlet{FD: l.fd, From: key.Dst.Addr(), To: key.Src}}
		return l.loop.Add(inner, unix.EPOLLIN, poll.Func(func(uint32) { l.answer(f) }))
	})
	return f
}

func (l *listener) answer(f *udpFlow) {
	if n, err := l.batch.Read(f.Value.inner.FD); err == nil {
		l.pass(f, &f.Value.outer, 0, n)
	} else if err != unix.EAGAIN {
		f.Close() // The target refused. The next datagram may find another.
	}
}

func (l *listener) pass(f *udpFlow, to *relay.Outlet, first, end int) {
	if now := l.loop.Now(); l.route.OwnerOnly && now.Sub(f.Value.checked) > ownerRecheck {
		if !l.owners.admits(l.protocol, f.Key.Src, f.Key.Dst) {
			f.Close()
			return
		}
		f.Value.checked = now
	}
	f.Touch()
	if l.batch.Write(to, first, end) == unix.ECONNREFUSED {
		f.Close()
	}
}
