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
	"kelp/internal/host/net/transit"
)

const (
	// synTurn is how many SYNs are handled before open streams get their turn.
	synTurn = 64
	// handshakeTimeout is how long a pod has to answer once its peer has.
	handshakeTimeout = 10 * time.Second
)

var hostTCP = relay.TCP()

// tcp holds each SYN until the real destination has answered, so that a pod's
// connect succeeds or fails as that one did.
type tcp struct {
	Config
	loop           *poll.Loop
	inlets         *inlets
	streams        *relay.Streams
	toNode, toSelf *injector
	dials          map[relay.Key]*dial
}

// dial is a connection that the pod has not yet completed.
type dial struct {
	*tcp
	syn    packet.SYN
	fd     int
	seen   uint32
	began  time.Time
	expiry *time.Timer
}

func startTCP(c Config, loop *poll.Loop) (_ *tcp, err error) {
	t := &tcp{Config: c, loop: loop, streams: relay.NewStreams(loop, c.Bulk),
		dials: map[relay.Key]*dial{}}
	if t.toNode, err = newInjector(c); err != nil {
		return nil, err
	}
	if t.toSelf, err = newInjector(c, sock.Int(unix.SOL_SOCKET, unix.SO_MARK, transit.Mark)); err != nil {
		return nil, err
	}
	if t.inlets, err = openInlets(c, loop, relay.TCP(sock.Transparent, sock.ReuseAddr), t.accept); err != nil {
		return nil, err
	}
	syns, err := newCapture()
	if err != nil {
		return nil, err
	}
	return t, loop.Add(syns.fd, unix.EPOLLIN, poll.Func(func(events uint32) {
		if events&unix.EPOLLERR != 0 {
			_ = sock.Error(syns.fd) // The node's link is gone; this is reported until it is read.
		}
		syns.read(synTurn, t.open)
	}))
}

func (t *tcp) open(b []byte) {
	syn, ok := packet.ParseSYN(b)
	if !ok || !t.handles(syn.Src.Addr(), syn.Dst.Addr()) ||
		syn.Dst == netip.AddrPortFrom(t.Policy.Family(syn.Dst.Addr()).Gateway(), transit.DNSPort) {
		return
	}
	key := relay.Key{Src: syn.Src, Dst: syn.Dst}
	if d := t.dials[key]; d != nil {
		if d.syn = syn; d.seen != 0 {
			d.release()
		}
		return
	}
	target, err := t.admit(ports.TCP, key)
	if err != nil {
		t.refuse(&syn, err)
		return
	}
	if !t.Flows.Take(syn.Src.Addr()) {
		t.refuse(&syn, unix.ECONNREFUSED)
		return
	}
	d := &dial{tcp: t, syn: syn, began: t.loop.Now()}
	if d.fd, err = hostTCP.Dial(netip.AddrPort{}, target); err == nil {
		err = t.loop.Add(d.fd, relay.StreamEvents, d)
	}
	if err != nil {
		t.Flows.Return(syn.Src.Addr())
		t.refuse(&syn, err)
		return
	}
	t.dials[key] = d
}

func (t *tcp) refuse(syn *packet.SYN, err error) {
	switch why, ok := failure(err); {
	case err == unix.ETIMEDOUT:
		// Silence is answered with silence.
	case ok && why != packet.NoPort:
		t.toNode.unreachable(syn.Quote(), err)
	default:
		t.toNode.send(syn.AppendReset(t.toNode.buffer), syn.Src.Addr())
	}
}

// Ready acts on the outcome of the host's connect.
func (d *dial) Ready(events uint32) {
	first := d.seen == 0
	if d.seen |= events; !first {
		return
	}
	if events&unix.EPOLLERR != 0 {
		// These two mean that the peer accepted and has already hung up.
		if err := sock.Error(d.fd); err != unix.ECONNRESET && err != unix.EPIPE {
			d.abandon()
			d.refuse(&d.syn, err)
			return
		}
	}
	if d.loop.Now().Sub(d.began) > recheckAfter {
		if _, err := d.admit(ports.TCP, d.key()); err != nil {
			d.abandon()
			d.refuse(&d.syn, err)
			return
		}
	}
	d.release()
	d.expiry = d.loop.After(handshakeTimeout, func() {
		if d.dials[d.key()] == d {
			d.abandon()
		}
	})
}

func (d *dial) key() relay.Key { return relay.Key{Src: d.syn.Src, Dst: d.syn.Dst} }

// release lets the SYN through to the listener.
func (d *dial) release() { d.toSelf.send(d.syn.Append(d.toSelf.buffer), d.syn.Dst.Addr()) }

func (d *dial) abandon() {
	delete(d.dials, d.key())
	d.loop.Drop(d.fd)
	d.Flows.Return(d.syn.Src.Addr())
}

func (t *tcp) accept(listener int) {
	// The listener stays ready while it has more, and must keep up with synTurn.
	for range min(len(t.dials)+1, 2*synTurn) {
		fd, src, err := sock.Accept(listener)
		if err != nil {
			return
		}
		key := relay.Key{Src: src, Dst: sock.Local(fd)}
		d := t.dials[key]
		if d == nil || d.seen == 0 {
			unix.Close(fd)
			continue
		}
		delete(t.dials, key)
		d.expiry.Stop()
		t.streams.JoinUnless(t.Direct.Outward(d.fd, key.Src, key.Dst), fd, d.fd, d.seen, func() bool { return t.allows(ports.TCP, key) }, func() { t.Flows.Return(src.Addr()) })
		if len(t.dials) == 0 {
			return
		}
	}
}
