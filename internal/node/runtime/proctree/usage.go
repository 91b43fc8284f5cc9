package proctree

import (
	"strconv"
	"strings"
	"time"
)

// tick is the unit of the times in /proc, on every architecture.
const tick = 10 * time.Millisecond

// Usage is what a container uses.
type Usage struct {
	// The times and faults count from the container's start, and never fall.
	User, System             time.Duration
	MinorFaults, MajorFaults uint64
	Threads                  uint64
	Memory
}

// Memory is in bytes. A page that several processes share counts for each by
// its share, so the sum over a container counts it once.
type Memory struct {
	Resident uint64
	// Anon, File and Shared are the parts of Resident.
	Anon, File, Shared uint64
	Swap               uint64
}

// Usage reads what the container uses now.
func (g *Group) Usage() Usage {
	return g.usage(func() []process { return g.tree.members(g) })
}

func (g *Group) usage(list func() []process) Usage {
	g.mu.Lock()
	defer g.mu.Unlock()
	members := list()
	total := g.meter.add(members)
	u := Usage{
		User:        time.Duration(total.userTicks) * tick,
		System:      time.Duration(total.systemTicks) * tick,
		MinorFaults: total.minorFaults,
		MajorFaults: total.majorFaults,
		Memory:      memoryOf(members),
	}
	for _, p := range members {
		u.Threads += p.threads
	}
	return u
}

func (m *Memory) addRollup(text string) {
	into := map[string]*uint64{
		"Pss": &m.Resident, "Pss_Anon": &m.Anon, "Pss_File": &m.File, "Pss_Shmem": &m.Shared, "SwapPss": &m.Swap,
	}
	for line := range strings.Lines(text) {
		if name, value, _ := strings.Cut(line, ":"); into[name] != nil {
			kib, _ := strconv.ParseUint(strings.Trim(value, " \tkB\n"), 10, 64)
			*into[name] += kib << 10
		}
	}
}

type counters struct {
	userTicks, systemTicks, minorFaults, majorFaults uint64
}

func (c counters) plus(o counters) counters {
	return counters{c.userTicks + o.userTicks, c.systemTicks + o.systemTicks, c.minorFaults + o.minorFaults, c.majorFaults + o.majorFaults}
}

// above returns by how much each counter of c exceeds that of o.
func (c counters) above(o counters) counters {
	over := func(a, b uint64) uint64 { return a - min(a, b) }
	return counters{
		over(c.userTicks, o.userTicks), over(c.systemTicks, o.systemTicks),
		over(c.minorFaults, o.minorFaults), over(c.majorFaults, o.majorFaults),
	}
}

// meter turns readings of a changing set of processes into running totals.
type meter struct {
	total counters
	last  []process
}

// add takes a reading, parents first, and returns the totals.
//
// When a process ends, the kernel adds its counters to those of the parent
// that waits for it. So what it had at the last reading must come off that
// ancestor's growth, or it would count twice. A process that ends with no
// ancestor in the container keeps what it had at the last reading.
func (m *meter) add(now []process) counters {
	alive := map[identity]bool{}
	for _, p := range now {
		alive[p.identity] = true
	}
	counted := map[identity]counters{}
	heirs := map[int]identity{}
	for _, p := range m.last {
		heir, ok := heirs[p.parent]
		if alive[p.identity] {
			heir, ok = p.identity, true
		}
		if ok {
			heirs[p.pid] = heir
			counted[heir] = counted[heir].plus(p.counters)
		}
	}
	for _, p := range now {
		m.total = m.total.plus(p.above(counted[p.identity]))
	}
	m.last = now
	return m.total
}
