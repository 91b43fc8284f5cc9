package proctree

import (
	"bytes"
	"os"
	"strconv"
	"sync"
	"time"
)

// recountPeriod is how often every process outside the containers is examined again,
// in case the PIDs have gone all the way round between two listings.
const recountPeriod = time.Minute

// Census knows the container of each process in the caller's PID namespace. It
// examines a process when it is new, and a container keeps it from then on.
type Census struct {
	mu     sync.Mutex
	owners owners[Set]
	// sets has every PID of the last listing, with nil for those of no container.
	sets map[int]*Set
	// newest is the last PID that the kernel had handed out at the latest listing,
	// and before at the one before that.
	newest, before int
	recounted      time.Time
}

// Track starts to follow the container whose first process is pid.
func (c *Census) Track(pid int) (*Set, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := &Set{census: c, members: map[int]*member{}}
	if err := c.owners.add(pid, s); err != nil {
		return nil, err
	}
	if c.sets == nil {
		c.sets = map[int]*Set{}
	}
	for _, p := range descendants(pid) {
		if p.pid == pid || c.owners.of(p.pid) == s {
			c.assign(p, s)
		}
	}
	return s, nil
}

// Update finds the processes that have started. It reads one file if there are none.
func (c *Census) Update() {
	c.mu.Lock()
	defer c.mu.Unlock()
	// A process gets its PID a moment before /proc shows it, and a runtime's enters
	// its container a moment later still. So a PID is new for two listings.
	newest := newestPID()
	if newest == c.newest && newest == c.before && newest != 0 || c.sets == nil {
		return
	}
	since, recount := c.before, time.Since(c.recounted) > recountPeriod
	if c.newest, c.before = newest, c.newest; recount {
		c.recounted = time.Now()
	}
	listed := numbersIn("/proc")
	sets, pending := make(map[int]*Set, len(listed)), map[int]bool{}
	for _, pid := range listed {
		s, known := c.sets[pid]
		if sets[pid] = s; !known || handedOut(pid, since, newest) || recount && s == nil {
			pending[pid] = true
		}
	}
	c.sets = sets
	for pid := range pending {
		c.examine(pid, pending)
	}
}

// examine returns a process's container, and first finds it if that is pending.
func (c *Census) examine(pid int, pending map[int]bool) *Set {
	if !pending[pid] {
		return c.sets[pid]
	}
	delete(pending, pid)
	p, ok := readProcess(pid)
	if s := c.sets[pid]; !ok || s.has(p) {
		return s
	}
	s := c.owners.of(pid)
	if s == nil {
		s = c.examine(p.parent, pending)
	}
	c.assign(p, s)
	return s
}

func (c *Census) assign(p process, s *Set) {
	if c.sets[p.pid] = s; s != nil {
		s.members[p.pid] = &member{process: p, clock: unread}
	}
}

// handedOut reports whether a PID comes after since and up to newest. PIDs go round.
func handedOut(pid, since, newest int) bool {
	if since <= newest {
		return since < pid && pid <= newest
	}
	return since < pid || pid <= newest
}

// newestPID returns 0 if the kernel does not tell.
func newestPID() int {
	text, _ := os.ReadFile("/proc/loadavg")
	pid, _ := strconv.Atoi(string(bytes.TrimSpace(text[bytes.LastIndexByte(text, ' ')+1:])))
	return pid
}
