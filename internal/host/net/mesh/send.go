package mesh

import (
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/conn"
	"golang.zx2c4.com/wireguard/device"

	"kelp/internal/host/net/sock"
)

// A run of equal datagrams goes through the kernel as one packet, within these.
const (
	maxRun      = 64
	maxRunBytes = 65487
)

func (w *bind) Send(messages [][]byte, ep conn.Endpoint) error {
	e := *ep.(*endpoint)
	p := w.path(e.to)
	for _, m := range messages {
		// A cookie is the one message that WireGuard sends to a stranger.
		if p == nil && m[0] != device.MessageCookieReplyType {
			p = w.addPath(e.to)
		}
		if m[0] == device.MessageTransportType && !p.used.Swap(true) {
			w.probe(p, e)
		}
		errno := w.sendMessage(m, e, p)
		if errno != 0 && p != nil && (errno == unix.EMSGSIZE || errno == unix.EINVAL) {
			p.reroute() // ICMP may have lowered the MTU.
			errno = w.sendMessage(m, e, p)
		}
		if errno != 0 && e.from.IsValid() {
			e.from = netip.Addr{}
			errno = w.sendMessage(m, e, p)
		}
		if (errno == unix.EIO || errno == unix.EINVAL) && p != nil && !p.single.Swap(true) {
			errno = w.sendMessage(m, e, p)
		}
		if errno != 0 {
			return errno
		}
	}
	return nil
}

func (w *bind) sendMessage(m []byte, e endpoint, p *path) unix.Errno {
	if p != nil && len(m) > p.payload(leastMTU) {
		p.busy.Store(true)
	}
	if p == nil || len(m) <= p.room() {
		var env envelope
		return w.send(w.address(&env, e, 0), iovec(m))
	}
	return w.sendPieces(m, e, p)
}

func (w *bind) sendPieces(m []byte, e endpoint, p *path) unix.Errno {
	room := p.room()
	size, run, segment := room-pieceHeaderSize, min(maxRun, maxRunBytes/room), room
	if run <= 1 || p.single.Load() {
		run, segment = 1, 0
	}
	s := scratches.Get().(*scratch)
	defer scratches.Put(s)
	h := w.address(&s.envelope, e, segment)
	for number := 0; number*size < len(m); {
		parts := s.parts[:0]
		for i := 0; i < run && number*size < len(m); i, number = i+1, number+1 {
			s.headers[i] = pieceHeader(m, number, size)
			parts = append(parts, iovec(s.headers[i][:]), iovec(m[number*size:min((number+1)*size, len(m))]))
		}
		if errno := w.send(h, parts...); errno != 0 {
			return errno
		}
	}
	return 0
}

type scratch struct {
	envelope envelope
	headers  [maxRun][pieceHeaderSize]byte
	parts    [2 * maxRun]unix.Iovec
}

var scratches = sync.Pool{New: func() any { return new(scratch) }}

// probe measures a path, if that is due.
func (w *bind) probe(p *path, e endpoint) {
	for _, probe := range p.probes(time.Now()) {
		w.offer(probe, e)
	}
}

// offer sends a datagram that may as well be lost.
func (w *bind) offer(datagram []byte, e endpoint) {
	var env envelope
	_ = w.send(w.address(&env, e, 0), iovec(datagram))
}

// envelope is what sendmsg and recvmsg take besides the data.
type envelope struct {
	header  unix.Msghdr
	control [96]byte
	name    sock.Addr
}

// address fills an envelope for datagrams of segment bytes, or with 0 for one.
func (w *bind) address(env *envelope, e endpoint, segment int) *unix.Msghdr {
	to, from := e.to.Addr(), e.from
	if w.local.Addr().Is6() {
		to, from = netip.AddrFrom16(to.As16()), netip.AddrFrom16(from.As16())
	}
	env.header = unix.Msghdr{Name: &env.name[0], Namelen: env.name.Set(netip.AddrPortFrom(to, e.to.Port())), Control: &env.control[0]}
	control := env.control[:0]
	if e.from.IsValid() {
		control = sock.AppendSource(control, from)
	}
	if segment != 0 {
		control = sock.AppendSegment(control, segment)
	}
	env.header.SetControllen(len(control))
	return &env.header
}
