// Package poll is an event loop over epoll. The agent uses it instead of a
// goroutine for each socket, because an idle connection then costs no stack, a
// packet wakes one thread and not two, and a loop's thread can live in another
// network namespace.
package poll

import (
	"context"
	"fmt"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// spinTime is enough for a program on the same host or a near one to answer.
const spinTime = 100 * time.Microsecond

// Handler acts on a descriptor's epoll events.
type Handler interface{ Ready(events uint32) }

// Func makes a function a Handler.
type Func func(events uint32)

// Ready calls f.
func (f Func) Ready(events uint32) { f(events) }

// slot is what the loop knows of a descriptor. The generation tells an event
// for a closed descriptor from one for its successor of the same number.
type slot struct {
	handler    Handler
	generation int32
}

// Loop calls handlers, one at a time. Post, Do and After are safe from any
// goroutine. The other methods are for handlers, and for use before Run.
type Loop struct {
	epoll, wake int
	slots       []slot
	again       []Handler
	now         time.Time
	spinner     Spinner

	mu      sync.Mutex
	posted  []func()
	stopped bool
}

// New makes a loop.
func New() (*Loop, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("make an event loop: %w", err)
	}
	l := &Loop{epoll: epoll, now: time.Now(), spinner: Spinner{Limit: spinTime}}
	if l.wake, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK); err == nil {
		err = l.Add(l.wake, unix.EPOLLIN, Func(l.runPosted))
	}
	if err != nil {
		unix.Close(epoll)
		return nil, fmt.Errorf("make an event loop: %w", err)
	}
	return l, nil
}

// Add hands fd to the loop, which closes it if it cannot watch it.
func (l *Loop) Add(fd int, events uint32, h Handler) error {
	if fd >= len(l.slots) {
		l.slots = append(l.slots, make([]slot, fd+1-len(l.slots))...)
	}
	s := &l.slots[fd]
	s.generation++
	event := unix.EpollEvent{Events: events, Fd: int32(fd), Pad: s.generation}
	if err := unix.EpollCtl(l.epoll, unix.EPOLL_CTL_ADD, fd, &event); err != nil {
		unix.Close(fd)
		return err
	}
	s.handler = h
	return nil
}

// Handle changes the handler of fd.
func (l *Loop) Handle(fd int, h Handler) { l.slots[fd].handler = h }

// Remove takes fd back from the loop.
func (l *Loop) Remove(fd int) {
	l.slots[fd].handler = nil
	// This fails only for a descriptor that was never added.
	_ = unix.EpollCtl(l.epoll, unix.EPOLL_CTL_DEL, fd, nil)
}

// Drop closes fd.
func (l *Loop) Drop(fd int) {
	l.slots[fd].handler = nil
	unix.Close(fd)
}

// Each calls f with the handler of each descriptor. f may drop any of them.
func (l *Loop) Each(f func(Handler)) {
	for fd := range l.slots {
		if h := l.slots[fd].handler; h != nil {
			f(h)
		}
	}
}

// Again calls h with no events once the other handlers have had their turn.
func (l *Loop) Again(h Handler) { l.again = append(l.again, h) }

// Streaming tells the loop that it has moved part of a stream.
func (l *Loop) Streaming() { l.spinner.Streaming() }

// Now is when the current round of events began.
func (l *Loop) Now() time.Time { return l.now }

// Post calls f on the loop, unless the loop ends first.
func (l *Loop) Post(f func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.stopped {
		return
	}
	if l.posted = append(l.posted, f); len(l.posted) == 1 {
		// An eventfd refuses a write only when it is already readable.
		_, _ = unix.Write(l.wake, []byte{1, 0, 0, 0, 0, 0, 0, 0})
	}
}

// Do calls f on the loop and waits for it. ctx must end when the loop does.
func (l *Loop) Do(ctx context.Context, f func() error) error {
	done := make(chan error, 1)
	l.Post(func() { done <- f() })
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// After calls f on the loop once d has passed.
func (l *Loop) After(d time.Duration, f func()) *time.Timer {
	return time.AfterFunc(d, func() { l.Post(f) })
}

func (l *Loop) runPosted(uint32) {
	var count [8]byte
	_, _ = unix.Read(l.wake, count[:])
	l.mu.Lock()
	posted := l.posted
	l.posted = nil
	l.mu.Unlock()
	for _, f := range posted {
		f()
	}
}

// Run calls handlers until ctx ends, and then closes every descriptor.
func (l *Loop) Run(ctx context.Context) error {
	defer l.close()
	running := true
	defer context.AfterFunc(ctx, func() { l.Post(func() { running = false }) })()

	events := make([]unix.EpollEvent, 128)
	var due []Handler
	for running {
		due, l.again = l.again, due[:0]
		n, err := l.wait(events, len(due) == 0)
		if err != nil {
			return fmt.Errorf("wait for events: %w", err)
		}
		l.now = time.Now()
		for _, e := range events[:n] {
			if s := l.slots[e.Fd]; s.handler != nil && s.generation == e.Pad {
				s.handler.Ready(e.Events)
			}
		}
		for _, h := range due {
			h.Ready(0)
		}
		clear(due)
	}
	return nil
}

func (l *Loop) wait(events []unix.EpollEvent, block bool) (n int, err error) {
	look := func() bool {
		// This never blocks, so the scheduler need not know.
		r, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(l.epoll), uintptr(unsafe.Pointer(&events[0])), uintptr(len(events)), 0, 0, 0)
		if errno == 0 {
			n = int(r)
		}
		return n > 0
	}
	switch {
	case !block:
		look()
	case !l.spinner.Spin(look):
		n, err = unix.EpollWait(l.epoll, events, -1)
	}
	if err == unix.EINTR {
		return 0, nil
	}
	return n, err
}

func (l *Loop) close() {
	l.mu.Lock()
	l.stopped = true
	l.mu.Unlock()
	for fd, s := range l.slots {
		if s.handler != nil {
			l.Drop(fd)
		}
	}
	unix.Close(l.epoll)
}
