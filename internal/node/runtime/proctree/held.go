package proctree

import (
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// HeldAtMost returns a bound on Held, from the kernel's counters alone.
func (g *Group) HeldAtMost() (bytes uint64) {
	for _, p := range g.tree.members(g) {
		text, _ := os.ReadFile(procPath(p.pid, "status"))
		for _, name := range []string{"\nRssAnon:", "\nRssShmem:", "\nVmSwap:"} {
			_, rest, _ := strings.Cut(string(text), name)
			number, _, _ := strings.Cut(rest, "kB")
			kib, _ := strconv.ParseUint(strings.TrimSpace(number), 10, 64)
			bytes += kib << 10
		}
	}
	return bytes
}

// Held returns the container's memory that is not a cache of files.
func (g *Group) Held() uint64 {
	m := memoryOf(g.tree.members(g))
	return m.Anon + m.Shared + m.Swap
}

// memoryOf counts an address space once, though a child of vfork shows its
// parent's until it starts a program.
func memoryOf(processes []process) (m Memory) {
	for _, p := range processes {
		const kcmpVM = 1
		if order, _, errno := unix.Syscall6(unix.SYS_KCMP, uintptr(p.pid), uintptr(p.parent), kcmpVM, 0, 0, 0); errno == 0 && order == 0 {
			continue
		}
		// A process that has ended since has no memory.
		data, _ := os.ReadFile(procPath(p.pid, "smaps_rollup"))
		m.addRollup(string(data))
	}
	return m
}

// Whole meters every process of the caller's PID namespace.
type Whole struct{ group Group }

// Usage reads what they use now.
func (w *Whole) Usage() Usage {
	return w.group.usage(func() []process {
		children := childLister()
		var all []process
		for queue := []int{1}; len(queue) > 0; queue = queue[1:] {
			if p, ok := readProcess(queue[0]); ok {
				all, queue = append(all, p), append(queue, children(p.pid)...)
			}
		}
		return all
	})
}
