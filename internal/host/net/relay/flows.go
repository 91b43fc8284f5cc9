package relay

import (
	"container/list"
	"net/netip"
	"time"

	"golang.org/x/time/rate"

	"kelp/internal/host/net/poll"
	"kelp/internal/host/net/quota"
)

// Limits on datagram flows, for each table.
const (
	// MaxFlows leaves most of the host's ephemeral ports to others.
	MaxFlows = 8192
	// NewFlowRate is how many flows a source may open in a second. Past it,
	// datagrams are dropped faster than they can be sent, so others get through.
	NewFlowRate = 4096
	// A flow ends after this long without a datagram: shortIdle, or longIdle once
	// it has been more than one quick exchange. These are conntrack's old values.
	shortIdle = 30 * time.Second
	longIdle  = 180 * time.Second

	sweepEvery = 5 * time.Second
)

// Key names a flow by its first datagram.
type Key struct{ Src, Dst netip.AddrPort }

// Flow is an entry of Flows.
type Flow[T any] struct {
	Key   Key
	Value T

	table        *Flows[T]
	source       *source
	place        *list.Element
	opened, used time.Time
}

type source struct {
	flows   list.List // Least recently used first.
	opening *rate.Limiter
}

// Flows tracks the datagram flows of one loop. Nothing marks the end of such a
// flow, so it ends when it idles, or when its source needs the room.
type Flows[T any] struct {
	loop     *poll.Loop
	shared   *quota.Pool
	own      *quota.Pool
	release  func(T)
	flows    map[Key]*Flow[T]
	sources  map[netip.Addr]*source
	sweeping bool
}

// NewFlows makes a table whose flows each take a slot of shared, and are given
// to release when they end.
func NewFlows[T any](loop *poll.Loop, shared *quota.Pool, release func(T)) *Flows[T] {
	return &Flows[T]{loop: loop, shared: shared, own: quota.New(MaxFlows), release: release,
		flows: map[Key]*Flow[T]{}, sources: map[netip.Addr]*source{}}
}

// Get returns the flow with this key, or nil.
func (t *Flows[T]) Get(key Key) *Flow[T] { return t.flows[key] }

// Open adds a flow, whose Value open sets. Past a limit it returns nil and no error.
func (t *Flows[T]) Open(key Key, open func(*Flow[T]) error) (*Flow[T], error) {
	addr, now := key.Src.Addr(), t.loop.Now()
	s := t.sources[addr]
	if s == nil {
		s = &source{opening: rate.NewLimiter(NewFlowRate, NewFlowRate)}
	}
	if !s.opening.AllowN(now, 1) {
		return nil, nil
	}
	if !t.take(addr) {
		if s.flows.Len() == 0 {
			return nil, nil
		}
		if s.flows.Front().Value.(*Flow[T]).Close(); !t.take(addr) {
			return nil, nil
		}
	}
	f := &Flow[T]{Key: key, table: t, source: s, opened: now, used: now}
	if err := open(f); err != nil {
		t.own.Return(addr)
		t.shared.Return(addr)
		return nil, err
	}
	t.flows[key], t.sources[addr], f.place = f, s, s.flows.PushBack(f)
	if !t.sweeping {
		t.sweeping = true
		t.loop.After(sweepEvery, t.sweep)
	}
	return f, nil
}

func (t *Flows[T]) take(addr netip.Addr) bool {
	if !t.own.Take(addr) {
		return false
	}
	if !t.shared.Take(addr) {
		t.own.Return(addr)
		return false
	}
	return true
}

// CloseIf ends the flows for which ended is true.
func (t *Flows[T]) CloseIf(ended func(*Flow[T]) bool) {
	for _, f := range t.flows {
		if ended(f) {
			f.Close()
		}
	}
}

func (t *Flows[T]) sweep() {
	t.CloseIf(func(f *Flow[T]) bool { return expired(f.opened, f.used, t.loop.Now()) })
	if t.sweeping = len(t.flows) > 0; t.sweeping {
		t.loop.After(sweepEvery, t.sweep)
	}
}

func expired(opened, used, now time.Time) bool {
	if used.Sub(opened) > 2*time.Second {
		return now.Sub(used) > longIdle
	}
	return now.Sub(used) > shortIdle
}

// Touch notes that the flow carried a datagram.
func (f *Flow[T]) Touch() {
	f.used = f.table.loop.Now()
	f.source.flows.MoveToBack(f.place)
}

// Close ends the flow.
func (f *Flow[T]) Close() {
	t, addr := f.table, f.Key.Src.Addr()
	delete(t.flows, f.Key)
	if f.source.flows.Remove(f.place); f.source.flows.Len() == 0 {
		delete(t.sources, addr)
	}
	t.release(f.Value)
	t.own.Return(addr)
	t.shared.Return(addr)
}
