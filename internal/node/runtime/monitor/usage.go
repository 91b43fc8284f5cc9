package monitor

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"sync"
	"time"

	"kelp/internal/node/runtime/limits"
	"kelp/internal/node/runtime/proctree"
)

// Figures are what one container uses.
type Figures struct {
	ID   string
	Time time.Time
	proctree.Usage
	Limits   limits.Limits
	OOMKills uint64
}

// Measure returns the figures of the containers that match. It returns only the IDs of
// those whose cgroups have the figures, and leaves out those that cannot be measured now.
func (m *Monitor) Measure(ctx context.Context, match func(id string) bool) (measured []Figures, inCgroups []string) {
	update := sync.OnceFunc(m.census.Update)
	var mu sync.Mutex
	var sandboxes sync.WaitGroup
	for _, c := range m.all(func(c *container) bool { return match(c.id) }) {
		measure := func() {
			if f, ok := m.measure(ctx, c); ok {
				mu.Lock()
				defer mu.Unlock()
				measured = append(measured, f)
			}
		}
		if m.kernelCounts(c) {
			inCgroups = append(inCgroups, c.id)
		} else if update(); c.Sandbox != "" {
			sandboxes.Go(measure)
		} else {
			measure()
		}
	}
	sandboxes.Wait()
	return measured, inCgroups
}

func (m *Monitor) measure(ctx context.Context, c *container) (Figures, bool) {
	sample := c.processes.Sample()
	f := Figures{ID: c.id, Time: time.Now()}
	if sample.Processes == 0 {
		if _, err := os.Lstat(c.bundle); errors.Is(err, fs.ErrNotExist) {
			m.Remove(c.id) // containerd has cleaned up after its shim, and deletes no task.
			return f, false
		}
	}
	m.mu.Lock()
	stopped := m.paused && c.Sandbox != ""
	m.mu.Unlock()
	err := errors.New("the sandbox is paused")
	if !stopped {
		f.Usage, err = c.gauge.usage(ctx, sample)
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	if err == nil {
		c.noteWork(f.Work)
		if m.memoryLimit(c) == 0 {
			c.memory.held = f.Held()
		}
		report(ctx, c, m.show(c))
	}
	if c.cpu.saved != c.User+c.System {
		c.cpu.saved = c.User + c.System
		report(ctx, c, c.save())
	}
	f.User, f.System, f.Limits, f.OOMKills = c.User, c.System, c.Limits, c.OOMKills
	// CRI asks for the figures of a container that has ended, to learn why it did.
	return f, err == nil || c.OOMKills > 0
}

// noteWork brings the container's CPU time up to date. The gauge of a new monitor has
// missed the processes that ended before it, and the times must never fall.
func (c *container) noteWork(w proctree.Work) {
	if c.cpu.missed == nil {
		c.cpu.missed = &proctree.Work{User: max(c.User-w.User, 0), System: max(c.System-w.System, 0)}
	}
	c.User, c.System = max(c.User, w.User+c.cpu.missed.User), max(c.System, w.System+c.cpu.missed.System)
}
