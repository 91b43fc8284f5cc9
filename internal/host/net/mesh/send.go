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
	defer w.sending.done(weightOf(messages))
	e := *ep.(*endpoint)
	p := w.path(e.to)
	for len(messages) > 0 {
		m := messages[0]
		// A cookie is the one message that WireGuard sends to a stranger.
		if p == nil && m[0] != device.MessageCookieReplyType {
			p = w.addPath(e.to)
		}
		if m[0] == device.MessageTransportType && !p.used.Swap(true) {
			w.probe(p, e)
		}
		sent, errno := w.sendFirst(messages, e, p)
		if errno != 0 && p != nil && (errno == unix.EMSGSIZE || errno == unix.EINVAL) {
			p.reroute() // ICMP may have lowered the MTU.
			sent, errno = w.sendFirst(messages, e, p)
		}
		if errno != 0 && e.from.IsValid() {
			e.from = netip.Addr{}
			sent, errno = w.sendFirst(messages, e, p)
		}
		if (errno == unix.EIO || errno == unix.EINVAL) && p != nil && !p.single.Swap(true) {
			sent, errno = w.sendFirst(messages, e, p)
		}
		if errno != 0 {
			return errno
		}
		messages = messages[sent:]
	}
	return nil
}

// weightOf is that of the packets in messages.
func weightOf(messages [][]byte) (total int) {
	for _, m := range messages {
		if m[0] == device.MessageTransportType && len(m) > device.MessageKeepaliveSize {
			total += weight(len(m) - device.MessageTransportSize)
		}
	}
	return total
}

// sendFirst sends the first message, and those that make a run with it. It returns how many that is.
func (w *bind) sendFirst(messages [][]byte, e endpoint, p *path) (int, unix.Errno) {
	size, run := len(messages[0]), 1
	if p != nil {
		if size > p.payload(leastMTU) {
			p.busy.Store(true)
		}
		if size > p.room() {
			return 1, w.sendPieces(messages[0], e, p)
		}
		// The last of a run may be shorter.
		for limit := min(len(messages), batchSize, maxRunBytes/size); run < limit && !p.single.Load() && len(messages[run-1]) == size && len(messages[run]) <= size; {
			run++
		}
	}
	var (
		env   envelope
		parts [batchSize]unix.Iovec
	)
	for i, m := range messages[:run] {
		parts[i] = iovec(m)
	}
	if run == 1 {
		size = 0
	}
	return run, w.send(w.address(&env, e, size), parts[:run]...)
}

func (w *bind) sendPieces(m []byte, e endpoint, p *path) unix.Errno {
	room := p.room()
	size, run, segment := room-pieceHeaderSize, min(maxRun, maxRunBytes/room), room
	if run <= 1 || p.single.Load() {
		run, segment = 1, 0
	}
	w.recent.add(m)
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
	_       [0]uint64 // Ancillary data must be aligned.
	control [96]byte
	name    sock.Addr
}

// address fills an envelope for datagrams of segment bytes, or with 0 for one.
func (w *bind) address(env *envelope, e endpoint, segment int) unix.Msghdr {
	to, from := e.to.Addr(), e.from
	if w.local.Addr().Is6() {
		to, from = netip.AddrFrom16(to.As16()), netip.AddrFrom16(from.As16())
	}
	header := unix.Msghdr{Name: &env.name[0], Namelen: env.name.Set(netip.AddrPortFrom(to, e.to.Port())), Control: &env.control[0]}
	control := env.control[:0]
	if e.from.IsValid() {
		control = sock.AppendSource(control, from)
	}
	if segment != 0 {
		control = sock.AppendSegment(control, segment)
	}
	header.SetControllen(len(control))
	return header
}
