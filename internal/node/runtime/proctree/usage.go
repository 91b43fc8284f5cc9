package proctree

import (
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// tick is the unit of the times in /proc, on every architecture.
const tick = 10 * time.Millisecond

// Usage is what some processes use.
type Usage struct {
	Work
	Memory
}

// Work is what some processes have done. The times and faults count from their
// start, and never fall.
type Work struct {
	User, System             time.Duration
	MinorFaults, MajorFaults uint64
	Threads                  uint64
}

// Memory is in bytes. A page that several processes share counts for each by
// its share, so the sum over a container counts it once.
type Memory struct {
	Resident uint64
	// Anon, File and Shared are the parts of Resident.
	Anon, File, Shared uint64
	Swap               uint64
}

// Held is the memory that the kernel could not take back without swap: anonymous
// and shared, but not the cache of files.
func (m Memory) Held() uint64 { return m.Anon + m.Shared + m.Swap }

// memoryOf counts an address space once, though a child of vfork shows its
// parent's until it starts a program.
func memoryOf(processes []process) (m Memory) {
	for _, p := range processes {
		const kcmpVM = 1
		if order, _, errno := unix.Syscall6(unix.SYS_KCMP, uintptr(p.pid), uintptr(p.parent), kcmpVM, 0, 0, 0); errno == 0 && order == 0 {
			continue
		}
		// A process that has ended since has no memory.
		m.addRollup(readOfAnyThread(p.pid, "smaps_rollup", "Rss:"))
	}
	return m
}

// heldAtMost bounds a process's part of Memory.Held, from the kernel's counters alone.
func heldAtMost(pid int) (bytes uint64) {
	text := readOfAnyThread(pid, "status", "\nVmRSS:")
	for _, name := range []string{"RssAnon:", "RssShmem:", "VmSwap:"} {
		_, rest, _ := strings.Cut(text, name)
		number, _, _ := strings.Cut(rest, "kB")
		kib, _ := strconv.ParseUint(strings.TrimSpace(number), 10, 64)
		bytes += kib << 10
	}
	return bytes
}

// readOfAnyThread returns what follows mark in one of a process's files. A process
// whose first thread has ended shows its memory only in the files of the others.
func readOfAnyThread(pid int, name, mark string) string {
	data, _ := os.ReadFile(procPath(pid, name))
	if _, rest, found := strings.Cut(string(data), mark); found {
		return rest
	}
	for _, tid := range Threads(pid) {
		data, _ := os.ReadFile(procPath(pid, "task/"+strconv.Itoa(tid)+"/"+name))
		if _, rest, found := strings.Cut(string(data), mark); found {
			return rest
		}
	}
	return ""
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

// work takes a reading, parents first.
func (m *meter) work(now []process) Work {
	total := m.add(now)
	w := Work{
		User: time.Duration(total.userTicks) * tick, System: time.Duration(total.systemTicks) * tick,
		MinorFaults: total.minorFaults, MajorFaults: total.majorFaults,
	}
	for _, p := range now {
		w.Threads += p.threads
	}
	return w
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
