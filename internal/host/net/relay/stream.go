package relay

import (
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// copySize is the most that is copied at once. A direction that fills it
	// goes on by splice, until a read brings less than spliceFrom.
	copySize   = 32 << 10
	spliceFrom = 8 << 10
	// turnSize is how much one direction moves before others get their turn.
	turnSize = 2 << 20
	// bulkFrom is how much a stream carries before it moves to a bulk loop.
	bulkFrom = 8 << 20
	// resetGrace is how long the bytes that came before a reset may take to
	// reach the other side, and resetPoll how often that is checked.
	resetGrace = 2 * time.Second
	resetPoll  = 5 * time.Millisecond
)

// stream is two sockets that act as one connection.
type stream struct {
	on      *Streams
	ends    [2]end
	allowed func() bool
	done    func()
	carried int
	settled bool // It will not move to another loop.
	closed  bool
	// resetBy is set once one end has failed.
	resetBy time.Time
}

// end is one socket, and the state of the direction that starts at it.
type end struct {
	fd     int
	stream *stream
	peer   *end

	// Events come on edges, so these hold until a call finds otherwise.
	readable, writable bool
	// more means that a short read does not prove the socket empty: a FIN or an
	// urgent mark lies ahead.
	more bool
	// connecting holds until the handshake's last packet has been let go.
	connecting bool
	hungUp     bool
	heavy      bool
	queued     bool // It has asked for another turn.
	failed     bool
	finished   bool // All that it will send has been passed on.

	pipe  *pipe
	piped int
}

// Ready moves what the events allow.
func (e *end) Ready(events uint32) {
	s := e.stream
	if s.closed {
		return
	}
	if events == 0 {
		e.queued = false
	}
	e.hungUp = e.hungUp || events&unix.EPOLLRDHUP != 0
	e.more = e.more || events&(unix.EPOLLRDHUP|unix.EPOLLPRI) != 0
	e.readable = e.readable || events&(unix.EPOLLIN|unix.EPOLLPRI) != 0
	e.writable = e.writable || events&unix.EPOLLOUT != 0
	if events&unix.EPOLLERR != 0 {
		e.fail()
	}
	e.pump()
	e.peer.pump()
	if e.connecting && e.writable {
		e.connecting = false
		releaseACK(e.fd)
	}

	switch {
	case !s.resetBy.IsZero():
		e.pump() // The peer's turn may have been what found this end failed.
		s.resetIfDue()
	case e.finished && e.peer.finished:
		_ = resetOnClose(e.fd, 0)
		_ = resetOnClose(e.peer.fd, 0)
		s.close()
	case s.carried > bulkFrom && !s.settled && len(s.on.bulk.lanes) > 0:
		s.move()
	}
}

// pump moves bytes from e to its peer until either would block.
func (e *end) pump() {
	s, to := e.stream, e.peer
	for start := s.carried; to.writable && !to.failed && !e.finished; {
		switch {
		case e.piped > 0:
			e.drain()
		case !e.readable:
			return
		case s.carried-start >= turnSize:
			if !e.queued {
				e.queued = true
				s.on.loop.Again(e)
			}
			return
		case !e.heavy || !e.fill():
			e.copy()
		}
	}
}

// copy peeks, sends, and then discards only what was sent.
func (e *end) copy() {
	buffer := e.stream.on.buffer
	n, errno := transfer(unix.SYS_RECVFROM, e.fd, buffer, unix.MSG_PEEK)
	switch {
	case errno == unix.EAGAIN && !e.failed:
		e.readable = false
		return
	case errno != 0:
		e.fail()
		e.finished = true
		return
	case n == 0:
		e.finished = true
		// After a failure a reset follows instead, and after the peer's FIN a close.
		if !e.failed && !e.peer.finished && unix.Shutdown(e.peer.fd, unix.SHUT_WR) != nil {
			e.peer.fail()
		}
		return
	}
	flags := unix.MSG_NOSIGNAL
	if e.hungUp && !e.failed {
		flags |= unix.MSG_MORE // The FIN follows at once, and can share the packet.
	}
	sent, errno := transfer(unix.SYS_SENDTO, e.peer.fd, buffer[:n], flags)
	if !e.peer.wrote(errno) {
		return
	}
	if dropped, _ := transfer(unix.SYS_RECVFROM, e.fd, buffer[:sent], unix.MSG_TRUNC); dropped != sent {
		e.fail() // Going on would repeat bytes.
		e.finished = true
	}
	e.stream.carried += sent
	if n >= spliceFrom {
		e.stream.on.loop.Streaming()
	}
	e.heavy = n == len(buffer)
	e.readable = e.heavy || e.more || sent < n
}

// fill splices from the socket into a pipe, and reports false if copy should
// act instead.
func (e *end) fill() bool {
	pipes := &e.stream.on.bulk.pipes
	p := pipes.get()
	if p == nil {
		return false
	}
	n, errno := splice(e.fd, p.w, pipeSize)
	if n > 0 {
		e.pipe, e.piped, e.heavy = p, n, n >= spliceFrom
		return true
	}
	pipes.put(p, true)
	if errno == unix.EAGAIN && !e.more {
		e.readable = false
		return true
	}
	if errno != 0 && errno != unix.EAGAIN {
		e.fail()
	}
	// To splice, an urgent mark looks like the end of the stream.
	e.heavy = false
	return false
}

func (e *end) drain() {
	n, errno := splice(e.pipe.r, e.peer.fd, e.piped)
	if !e.peer.wrote(errno) {
		return
	}
	e.stream.carried += n
	e.stream.on.loop.Streaming()
	if e.piped -= n; e.piped == 0 {
		e.stream.on.bulk.pipes.put(e.pipe, true)
		e.pipe = nil
	}
}

// wrote notes how a write to e ended, and reports whether it took any bytes.
func (e *end) wrote(errno unix.Errno) bool {
	if errno == unix.EAGAIN {
		e.writable = false
	} else if errno != 0 {
		e.fail()
	}
	return errno == 0
}

// fail notes that e was reset or lost. What it had received is still passed
// on, as a server's last words often come just before its reset.
func (e *end) fail() {
	e.failed, e.readable, e.more = true, true, true
	if s := e.stream; s.resetBy.IsZero() {
		s.resetBy = s.on.loop.Now().Add(resetGrace)
		s.on.loop.After(resetPoll, s.awaitReset)
	}
}

func (s *stream) awaitReset() {
	if !s.closed {
		s.resetIfDue()
	}
	if !s.closed {
		s.on.loop.After(resetPoll, s.awaitReset)
	}
}

func (s *stream) resetIfDue() {
	if s.ends[0].flushed() && s.ends[1].flushed() || s.on.loop.Now().After(s.resetBy) {
		s.close()
	}
}

// flushed reports whether e has been sent all that it can still be sent.
func (e *end) flushed() bool {
	if e.failed {
		return true
	}
	unsent, err := unix.IoctlGetInt(e.fd, unix.SIOCOUTQNSD)
	return e.peer.finished && (err != nil || unsent == 0)
}

func (s *stream) close() {
	s.closed = true
	for i := range s.ends {
		e := &s.ends[i]
		if e.pipe != nil {
			s.on.bulk.pipes.put(e.pipe, false)
		}
		if e.fd >= 0 {
			s.on.loop.Drop(e.fd)
		}
	}
	s.done()
}

// transfer and splice never block, so they spare the scheduler.

func transfer(trap uintptr, fd int, b []byte, flags int) (int, unix.Errno) {
	for {
		n, _, errno := unix.RawSyscall6(trap, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(b))), uintptr(len(b)), uintptr(flags), 0, 0)
		if errno != unix.EINTR {
			return int(n), errno
		}
	}
}

func splice(from, to, size int) (int, unix.Errno) {
	for {
		n, _, errno := unix.RawSyscall6(unix.SYS_SPLICE, uintptr(from), 0, uintptr(to), 0, uintptr(size), unix.SPLICE_F_NONBLOCK)
		if errno != unix.EINTR {
			return int(n), errno
		}
	}
}
