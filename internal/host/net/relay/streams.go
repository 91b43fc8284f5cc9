// Package relay moves bytes and datagrams between pairs of sockets, on event
// loops. It keeps no data of its own: what cannot be sent yet stays in the
// socket that it came from.
package relay

import (
	"context"
	"slices"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"kelp/internal/host/net/poll"
	"kelp/internal/host/net/sock"
)

// StreamEvents are the events for which a stream's sockets must be watched.
const StreamEvents = unix.EPOLLIN | unix.EPOLLOUT | unix.EPOLLPRI | unix.EPOLLRDHUP | unix.EPOLLET

// TCP describes a socket that can be joined, with more options. A listener
// passes them on to what it accepts.
func TCP(more ...sock.Option) sock.Spec {
	return sock.Spec{Type: unix.SOCK_STREAM, Options: append([]sock.Option{
		sock.Int(unix.SOL_TCP, unix.TCP_NODELAY, 1),
		// A connection may idle for ever, but not outlive its peer.
		sock.Int(unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1),
		sock.Int(unix.SOL_TCP, unix.TCP_KEEPIDLE, 120),
		// Until a stream has ended well, closing resets it. So if the agent dies,
		// nobody takes the part for the whole.
		func(fd int, _ bool) error { return resetOnClose(fd, 1) },
	}, more...)}
}

// HoldingACK describes a socket that is joined while it connects. The last packet of
// its handshake then leaves with the client's first bytes, if those have come, and the
// server wakes once and not twice. Until releaseACK lets that packet go, the
// server's accept waits, for up to 200 ms.
func HoldingACK(s sock.Spec) sock.Spec {
	s.Options = append(slices.Clip(s.Options), holdACK)
	return s
}

var holdACK = sock.Int(unix.SOL_TCP, unix.TCP_QUICKACK, 0)

// releaseACK undoes HoldingACK. It fails only where the next read or write does too.
func releaseACK(fd int) { _ = unix.SetsockoptInt(fd, unix.SOL_TCP, unix.TCP_QUICKACK, 1) }

func resetOnClose(fd int, on int32) error {
	return unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: on})
}

// Bulk is the loops to which streams move once they have carried a lot. There
// they use more cores, and do not delay new connections and short exchanges.
type Bulk struct {
	pipes pipePool
	lanes []*Streams
	next  atomic.Uint32
}

// NewBulk spreads heavy streams over loops. With none, they stay where they are.
func NewBulk(loops ...*poll.Loop) *Bulk {
	b := &Bulk{}
	for _, loop := range loops {
		b.lanes = append(b.lanes, NewStreams(loop, b))
	}
	return b
}

// Streams relays TCP connections on one loop.
type Streams struct {
	loop   *poll.Loop
	bulk   *Bulk
	buffer []byte
}

// NewStreams relays on loop.
func NewStreams(loop *poll.Loop, bulk *Bulk) *Streams {
	return &Streams{loop, bulk, make([]byte, copySize)}
}

// Join relays between two sockets until both directions end, and then calls
// done, from any loop. The loop must already watch dialled for StreamEvents, and
// seen are the events that it has reported so far; it may still be connecting.
// allowed is for ResetDenied, which also calls it from any loop.
func (ss *Streams) Join(accepted, dialled int, seen uint32, allowed func() bool, done func()) {
	s := &stream{on: ss, allowed: allowed, done: done}
	s.ends[0] = end{fd: accepted, stream: s, peer: &s.ends[1], writable: true, readable: seen == 0}
	s.ends[1] = end{fd: dialled, stream: s, peer: &s.ends[0], connecting: seen == 0}
	if ss.loop.Add(accepted, StreamEvents, &s.ends[0]) != nil {
		ss.loop.Drop(dialled)
		done()
		return
	}
	ss.loop.Handle(dialled, &s.ends[1])
	s.ends[1].Ready(seen)
}

// ResetDenied ends the streams that are no longer allowed. It is not for a handler.
func (ss *Streams) ResetDenied(ctx context.Context) error {
	// The bulk loops come last, so that a stream which moves there is not missed.
	for _, on := range append([]*Streams{ss}, ss.bulk.lanes...) {
		err := on.loop.Do(ctx, func() error {
			on.loop.Each(func(h poll.Handler) {
				if e, ok := h.(*end); ok && e == &e.stream.ends[0] && !e.stream.allowed() {
					e.stream.close()
				}
			})
			return nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// move hands s to a bulk loop. Events that the old loop has queued for it find
// it closed, and the new loop reports the sockets' state afresh.
func (s *stream) move() {
	b := s.on.bulk
	moved := &stream{on: b.lanes[int(b.next.Add(1))%len(b.lanes)], allowed: s.allowed, done: s.done, settled: true, ends: s.ends}
	s.closed = true
	for i := range moved.ends {
		e := &moved.ends[i]
		e.stream, e.peer, e.queued = moved, &moved.ends[1-i], false
		s.on.loop.Remove(e.fd)
	}
	loop := moved.on.loop
	loop.Post(func() {
		for i := range moved.ends {
			if e := &moved.ends[i]; loop.Add(e.fd, StreamEvents, e) != nil {
				e.fd = -1
			}
		}
		if moved.ends[0].fd < 0 || moved.ends[1].fd < 0 {
			moved.close()
		}
	})
}
