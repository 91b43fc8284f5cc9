package proctree

import (
	"bytes"
	"os"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// identity tells a process from a later one with the same PID.
type identity struct {
	pid   int
	start uint64
}

// process is one reading of /proc/PID/stat.
type process struct {
	identity
	parent  int
	dead    bool
	threads uint64
	// pages counts those that are resident.
	pages uint64
	// counters include the children that the process has waited for.
	counters
}

func procPath(pid int, name string) string { return "/proc/" + strconv.Itoa(pid) + "/" + name }

func readProcess(pid int) (process, bool) {
	data, err := os.ReadFile(procPath(pid, "stat"))
	if err != nil {
		return process{}, false
	}
	return parseStat(pid, data)
}

func parseStat(pid int, data []byte) (process, bool) {
	// The process chooses its name, which may hold spaces and brackets.
	fields := strings.Fields(string(data[bytes.LastIndexByte(data, ')')+1:]))
	if len(fields) < 22 {
		return process{}, false
	}
	// field takes the numbers that proc_pid_stat(5) uses.
	field := func(n int) uint64 {
		v, _ := strconv.ParseUint(fields[n-3], 10, 64)
		return v
	}
	return process{
		identity: identity{pid, field(22)},
		parent:   int(field(4)),
		dead:     (fields[0] == "Z" || fields[0] == "X") && field(20) <= 1,
		threads:  field(20),
		pages:    field(24),
		counters: counters{
			minorFaults: field(10) + field(11),
			majorFaults: field(12) + field(13),
			userTicks:   field(14) + field(16),
			systemTicks: field(15) + field(17),
		},
	}, true
}

// signal signals p, unless it has ended and another process has its PID.
func (p process) signal(sig unix.Signal) {
	// The handle is a pidfd, so the check below holds for the signal too.
	handle, err := os.FindProcess(p.pid)
	if err != nil {
		return
	}
	if now, ok := readProcess(p.pid); ok && now.identity == p.identity {
		_ = handle.Signal(sig) // It fails only if the process has just ended.
	}
	_ = handle.Release()
}

// Started returns when a process started, in the kernel's ticks. With the PID, that
// tells it from every other process. It returns false if there is no such process.
func Started(pid int) (uint64, bool) {
	p, ok := readProcess(pid)
	return p.start, ok
}

// cpuClock returns for how long a process's threads have run, or -1 if it is gone.
// It is one system call, and takes a twentieth of the time of a look into /proc.
func cpuClock(pid int) int64 {
	const sched = 2 // The clock's ID is made as in clock_getcpuclockid(3).
	var now unix.Timespec
	if unix.ClockGettime(int32(^pid<<3|sched), &now) != nil {
		return -1
	}
	return now.Nano()
}

// descendants returns a process and all below it, parents first.
func descendants(pid int) (all []process) {
	children := childLister()
	for queue := []int{pid}; len(queue) > 0; queue = queue[1:] {
		if p, ok := readProcess(queue[0]); ok {
			all, queue = append(all, p), append(queue, children(p.pid)...)
		}
	}
	return all
}

// Threads lists the threads of a process.
func Threads(pid int) []int { return numbersIn(procPath(pid, "task")) }

func numbersIn(dir string) []int {
	f, err := os.Open(dir)
	if err != nil {
		return nil
	}
	defer f.Close()
	names, _ := f.Readdirnames(-1)
	return numbers(names)
}

func numbers(words []string) []int {
	var all []int
	for _, word := range words {
		if n, err := strconv.Atoi(word); err == nil {
			all = append(all, n)
		}
	}
	return all
}

var kernelListsChildren = sync.OnceValue(func() bool {
	_, err := os.Stat("/proc/thread-self/children")
	return err == nil
})

// childLister returns a function that lists a process's children. Without
// CONFIG_PROC_CHILDREN that takes a reading of every process in the node.
func childLister() func(pid int) []int {
	if kernelListsChildren() {
		return listedChildren
	}
	return scannedChildren()
}

func listedChildren(pid int) []int {
	var all []int
	for _, tid := range Threads(pid) {
		data, _ := os.ReadFile(procPath(pid, "task/"+strconv.Itoa(tid)+"/children"))
		all = append(all, numbers(strings.Fields(string(data)))...)
	}
	return all
}

func scannedChildren() func(pid int) []int {
	children := map[int][]int{}
	for _, pid := range numbersIn("/proc") {
		if p, ok := readProcess(pid); ok {
			children[p.parent] = append(children[p.parent], pid)
		}
	}
	return func(pid int) []int { return children[pid] }
}
