package proctree

import (
	"cmp"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// Set is the processes of one container in a Census, as of its last Update.
type Set struct {
	census *Census
	// The census's lock guards these.
	members map[int]*member
	meter   meter
	sample  Sample
}

// member is a process as it was last read.
type member struct {
	process
	// clock is its cpuClock just before that.
	clock int64
	held  uint64
}

const unread = -2

// Sample is what the kernel's counters say of a container.
type Sample struct {
	Work
	// Ran grows, to the nanosecond, whenever one of the processes runs.
	Ran time.Duration
	// HeldAtMost and HeldAtLeast bound Memory.Held. The first counts a shared page
	// for each process, and the second is the largest process's part of that.
	HeldAtMost, HeldAtLeast uint64
	Processes               int
}

func (s *Set) has(p process) bool {
	return s != nil && s.members[p.pid] != nil && s.members[p.pid].identity == p.identity
}

// Sample is cheap: it reads only the processes that have run since the last one.
func (s *Set) Sample() Sample {
	s.census.mu.Lock()
	defer s.census.mu.Unlock()
	changed, lost := s.read(false)
	if lost {
		s.read(true) // Orphans have a new parent, though they have not run.
	}
	if changed {
		s.sample = Sample{Work: s.meter.work(s.list()), Ran: s.sample.Ran, Processes: len(s.members)}
		for _, m := range s.members {
			s.sample.HeldAtMost += m.held
			s.sample.HeldAtLeast = max(s.sample.HeldAtLeast, m.held)
		}
	}
	return s.sample
}

func (s *Set) read(all bool) (changed, lost bool) {
	for pid, m := range s.members {
		clock := cpuClock(pid)
		if clock == m.clock && clock >= 0 && !all {
			continue
		}
		changed = true
		p, ok := readProcess(pid)
		if !ok || p.identity != m.identity {
			delete(s.members, pid)
			lost = true
			continue
		}
		if m.clock == unread || p.pages != m.pages || p.pages == 0 || p.minorFaults != m.minorFaults {
			m.held = heldAtMost(pid)
		}
		s.sample.Ran += time.Duration(max(clock-max(m.clock, 0), 0))
		m.process, m.clock = p, clock
	}
	return changed, lost
}

// list returns the processes, parents first.
func (s *Set) list() []process {
	all := make([]process, 0, len(s.members))
	for _, m := range s.members {
		all = append(all, m.process)
	}
	slices.SortFunc(all, func(a, b process) int { return cmp.Or(cmp.Compare(a.start, b.start), a.pid-b.pid) })
	return all
}

// current returns the processes that are still there.
func (s *Set) current() []process {
	s.Sample()
	s.census.mu.Lock()
	defer s.census.mu.Unlock()
	return s.list()
}

// Memory counts each page once, and walks the page tables to do so.
func (s *Set) Memory() Memory { return memoryOf(s.current()) }

// PIDs lists the live processes, parents first.
func (s *Set) PIDs() (pids []int) {
	for _, p := range s.current() {
		if !p.dead {
			pids = append(pids, p.pid)
		}
	}
	return pids
}

// Kill sends each process SIGKILL.
func (s *Set) Kill() {
	for _, p := range s.current() {
		p.signal(unix.SIGKILL)
	}
}

// Close stops following the container.
func (s *Set) Close() {
	c := s.census
	c.mu.Lock()
	defer c.mu.Unlock()
	c.owners.remove(s)
	for pid, owner := range c.sets {
		if owner == s {
			c.sets[pid] = nil
		}
	}
	clear(s.members)
	s.sample.Processes = 0
}
