package monitor

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/containerd/log"

	"kelp/internal/node/runtime/proctree"
	"kelp/internal/sys/cgroup"
)

// The wait between looks is fast while a container is young or nears its limit,
// and slow otherwise.
const (
	fast = 100 * time.Millisecond
	slow = time.Second

	youth = 3 * time.Second
)

// memoryWatch is the watch over one container's memory.
type memoryWatch struct {
	held uint64
	// looked is when held was last known to be right.
	looked     time.Time
	hurryUntil time.Time
	// seen is from the sample of the last look. A container that has done nothing since needs none.
	seen    activity
	looking bool
	// announce reports the kill, which each look repeats until the container has ended.
	announce sync.Once
}

// activity changes if a container may have taken or freed memory.
type activity struct {
	faults, held uint64
	cpu          time.Duration
}

func activityOf(s proctree.Sample) activity {
	return activity{s.MinorFaults + s.MajorFaults, s.HeldAtMost, s.User + s.System}
}

// note takes a look's result. It hurries if, at the rate since the last look, the
// limit is a few slow waits away.
func (w *memoryWatch) note(now time.Time, held, limit uint64) {
	growth := float64(held) - float64(w.held)
	if growth > 0 && float64(held)+growth*float64(3*slow)/float64(now.Sub(w.looked)) > float64(limit) && w.hurryUntil.Before(now.Add(slow)) {
		w.hurryUntil = now.Add(slow)
	}
	w.held, w.looked = held, now
}

// memoryLimit returns the limit that is the monitor's to enforce, or 0. To the host's
// kernel, the containers of a gVisor sandbox are all one.
func (m *Monitor) memoryLimit(c *container) uint64 {
	if m.kernelCounts(c) {
		return 0
	}
	return c.Limits.Memory
}

func (m *Monitor) kernelCounts(c *container) bool {
	return c.Sandbox == "" && m.options.Node.Controls(cgroup.Memory)
}

// watchMemory starts a look at a container that has been active. A look can take
// long, so it holds up no other container's.
func (m *Monitor) watchMemory(ctx context.Context, c *container, sample proctree.Sample) {
	w, limit := &c.memory, m.memoryLimit(c)
	switch {
	case w.looking, m.kernelCounts(c), c.isSandbox(), m.paused && c.Sandbox != "":
		return
	case w.seen == activityOf(sample):
		w.looked = time.Now()
		return
	}
	w.seen, w.looking = activityOf(sample), true
	go func() {
		held, err := c.gauge.held(ctx, sample, limit)
		if m.noteMemory(ctx, c, sample, held, limit, err) {
			w.announce.Do(func() {
				log.G(ctx).Infof("container %s holds %d bytes, and has passed its memory limit of %d", c.id, held, limit)
				m.options.OOMKilled(c.id)
			})
			report(ctx, c, c.gauge.kill(ctx))
		}
	}()
}

// noteMemory reports whether the container must be killed. As with a cgroup, that is all of it.
func (m *Monitor) noteMemory(ctx context.Context, c *container, sample proctree.Sample, held, limit uint64, err error) (over bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if c.memory.looking = false; err != nil {
		// A sandbox knows nothing of a container before its start, and after its end.
		c.memory.seen = activity{}
		return false
	}
	hurried := time.Now().Before(c.memory.hurryUntil)
	if c.memory.note(time.Now(), held, limit); limit > 0 && !hurried && time.Now().Before(c.memory.hurryUntil) {
		m.wake()
	}
	if c.Sandbox == "" {
		c.noteWork(sample.Work)
	}
	// The limit may have been raised during the look.
	if over = limit > 0 && held > limit && limit == m.memoryLimit(c); over {
		c.OOMKills, c.memory.seen = 1, activity{}
		err = c.save()
	}
	report(ctx, c, errors.Join(err, m.show(c)))
	return over
}
