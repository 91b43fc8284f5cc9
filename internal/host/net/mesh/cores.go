package mesh

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/device"
)

// A packet passes three of WireGuard's goroutines each way. On one processor that
// wakes no other thread, and each batch is done before the next is read. So the mesh
// keeps to one until that is fully used. On more, WireGuard encrypts batches side
// by side, and still delivers each peer's packets in order.

const (
	maxCores = 8
	// loadPeriod is the time over which the use of CPU is judged.
	loadPeriod = 20 * time.Millisecond
	// fullLoad is the share of one core from which the mesh uses more.
	fullLoad = 0.85
	// maxBacklog is the weight that WireGuard may hold each way, at most 8 MiB of
	// its buffers. Its own queues would grow to hundreds of megabytes.
	maxBacklog = 128
	// drainTime is how long a full backlog may take to halve.
	drainTime = 10 * time.Millisecond
)

// weight is the work that a packet makes, from 1 to 8. WireGuard's padding does not change it.
func weight(size int) int { return 1 + (size+device.PaddingMultiple-1)>>13 }

// cores sets how many processors the mesh has.
type cores struct {
	most int
	// use sets the number, and load tells the share of a core that was used since its last call.
	use  func(int) int
	load func() float64

	many    atomic.Bool
	out, in backlog

	mu     sync.Mutex
	judged time.Time
	timer  *time.Timer
}

// newCores is for a process that has one processor now, and may have up to most.
func newCores(most int, use func(int) int, load func() float64) *cores {
	c := &cores{most: min(most, maxCores), use: use, load: load}
	c.out = backlog{cores: c, room: make(chan struct{}, 1)}
	c.in = backlog{cores: c, room: make(chan struct{}, 1)}
	return c
}

func loadMeter() func() float64 {
	var (
		since time.Time
		used  int64
	)
	return func() float64 {
		var clock unix.Timespec
		_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &clock) // This clock always exists.
		load := float64(clock.Nano()-used) / float64(time.Since(since))
		since, used = time.Now(), clock.Nano()
		return load
	}
}

// judge is called by traffic, and by a timer only while there are many processors.
func (c *cores) judge(now time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.most > 1 && now.Sub(c.judged) >= loadPeriod {
		c.judged = now
		c.set(c.load() >= fullLoad)
	}
}

func (c *cores) set(many bool) {
	if c.timer != nil {
		c.timer.Stop()
	}
	count := 1
	if many {
		count = c.most
		c.timer = time.AfterFunc(2*loadPeriod, func() { c.judge(time.Now()) })
	}
	if many != c.many.Load() {
		c.out.held.Store(0)
		c.in.held.Store(0)
		c.many.Store(many)
		c.use(count)
	}
}

// backlog is what WireGuard holds of one direction's packets, while there are many processors.
type backlog struct {
	cores *cores
	held  atomic.Int32
	room  chan struct{}
}

// add counts a batch that WireGuard is given. Only a socket that had more waiting
// shows that another core would have work.
func (b *backlog) add(weight int, more bool) {
	if more {
		b.cores.judge(time.Now())
	}
	if b.cores.many.Load() {
		b.held.Add(int32(weight))
	}
}

// done counts a batch that WireGuard has passed on.
func (b *backlog) done(weight int) {
	if b.cores.many.Load() && b.held.Add(-int32(weight)) <= maxBacklog/2 {
		select {
		case b.room <- struct{}{}:
		default:
		}
	}
}

// await returns when WireGuard may be given another batch.
func (b *backlog) await() {
	if !b.cores.many.Load() {
		runtime.Gosched()
		return
	}
	if b.held.Load() < maxBacklog {
		return
	}
	for limit := time.After(drainTime); b.held.Load() > maxBacklog/2; {
		select {
		case <-b.room:
		case <-limit:
			// WireGuard does not tell of packets that it drops. On one processor the
			// count starts afresh, and whatever does remain is done first.
			b.cores.mu.Lock()
			b.cores.set(false)
			b.cores.mu.Unlock()
			runtime.Gosched()
			return
		}
	}
}
