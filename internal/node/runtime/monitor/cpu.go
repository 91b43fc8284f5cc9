package monitor

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"syscall"
	"time"

	"github.com/prometheus/procfs"

	"kelp/internal/node/runtime/limits"
	"kelp/internal/node/runtime/proctree"
	"kelp/internal/sys/cgroup"
	"kelp/internal/sys/health"
)

// cpuWatch is the watch over one container's CPU time.
type cpuWatch struct {
	// use is the cores' worth that it has used up to the last beat, when its time was total.
	use   float64
	total time.Duration
	noted time.Time

	missed *proctree.Work
	// saved is the time in the container's record.
	saved time.Duration
}

func (w *cpuWatch) note(now time.Time, s proctree.Sample) {
	total := s.User + s.System
	w.use, w.total, w.noted = float64(total-w.total)/float64(now.Sub(w.noted)), total, now
}

// cpusOf returns the cores on which a container may run.
func (m *Monitor) cpusOf(c *container) limits.CPUs {
	if c.CPUs == nil {
		return m.options.Node.CPUs
	}
	return c.CPUs
}

// cpuLimit returns the limit on the processes of c. A sandbox has that of the containers
// that run in it, up to the number of cores with which it has started.
func (m *Monitor) cpuLimit(c *container) limits.Limits {
	if !c.isSandbox() {
		return c.Limits
	}
	var sum uint64
	for _, other := range m.containers {
		if other.Sandbox == c.id && other != c {
			sum += other.Limits.Quota
		}
	}
	if sum == 0 {
		return c.Limits
	}
	return limits.Limits{Quota: min(sum, c.Limits.Quota)}
}

// place gives a container, or its sandbox, as many cores as its limit allows.
func (m *Monitor) place(c *container) {
	if c.Sandbox != "" {
		c = m.containers[c.Sandbox]
	}
	if c == nil || m.options.Node.Controls(cgroup.CPU) {
		return
	}
	var cpus limits.CPUs
	if limit := m.cpuLimit(c); limit.Narrows(m.options.Node.CPUs) {
		var others []*tenant
		for _, other := range m.containers {
			if other != c {
				others = append(others, &tenant{other.CPUs, other.cpu.use})
			}
		}
		cpus = choose(m.options.Node.CPUs, others, c.CPUs, limit.Cores(), rand.Shuffle)
	}
	if !slices.Equal(cpus, c.CPUs) {
		m.move(context.Background(), c, cpus)
	}
}

func (m *Monitor) move(ctx context.Context, c *container, cpus limits.CPUs) {
	c.CPUs = cpus
	// A thread that starts during the first pass may inherit the old cores.
	for range 2 {
		m.census.Update()
		m.confineErr = m.confine(c)
	}
	report(ctx, c, errors.Join(c.save(), m.show(c)))
}

// confine puts each thread of a container on its cores, and returns the error of the first
// process. Others may have threads of the kernel's, such as io_uring's, which refuse.
func (m *Monitor) confine(c *container) (first error) {
	for _, pid := range c.processes.PIDs() {
		if err := m.cpusOf(c).Confine(pid); pid == c.PID && !errors.Is(err, syscall.EINVAL) {
			first = err
		}
	}
	return first
}

// balance runs on each beat. It moves busy containers off the cores that they must share,
// and takes back any other core that a program has given itself.
func (m *Monitor) balance(ctx context.Context, now time.Time, confined []*container) {
	tenants, anyActive := make([]*tenant, len(confined)), false
	for i, c := range confined {
		tenants[i] = &tenant{c.CPUs, c.cpu.use}
		if c.cpu.use >= active {
			anyActive = true
			_ = m.confine(c) // A move has reported what fails.
		}
	}
	if !anyActive {
		return
	}
	busy := m.cpuTimes.busy(now)
	if busy == nil {
		return
	}
	// Another node's monitor may see the same idle core. Chance keeps the two out of step.
	spread(m.options.Node.CPUs, busy, tenants, func() bool { return rand.IntN(4) > 0 })
	for i, c := range confined {
		if !slices.Equal(tenants[i].cpus, c.CPUs) {
			m.move(ctx, c, tenants[i].cpus)
		}
	}
}

// cpuTimes is the last reading of the host's counters for each core.
type cpuTimes struct {
	read  time.Time
	cores map[int64]procfs.CPUStat
}

// busy returns the part of the last beat for which each core has worked, for anyone on
// the host. It returns nil if it was not called on that beat too.
func (t *cpuTimes) busy(now time.Time) map[int]float64 {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return nil
	}
	stat, err := proc.Stat()
	last := *t
	if *t = (cpuTimes{now, stat.CPU}); err != nil || now.Sub(last.read) > 3*slow {
		return nil
	}
	busy := map[int]float64{}
	for cpu, times := range stat.CPU {
		idle := times.Idle + times.Iowait - last.cores[cpu].Idle - last.cores[cpu].Iowait
		busy[int(cpu)] = min(max(1-idle/now.Sub(last.read).Seconds(), 0), 1)
	}
	return busy
}

// Check says so if the host keeps the monitor from enforcing CPU limits.
func (m *Monitor) Check(context.Context) health.Report {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.confineErr != nil {
		return health.Warning("CPU limits are not enforced, since a container cannot be put on its cores: %v", m.confineErr)
	}
	return health.Report{}
}
