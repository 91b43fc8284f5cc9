package limits

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"kelp/internal/node/runtime/proctree"
)

// CPUs are the numbers of some cores, in rising order.
type CPUs []int

// NodeCPUs returns those that kelp was started on, which init has kept.
func NodeCPUs() (all CPUs, _ error) {
	var mask unix.CPUSet
	if err := unix.SchedGetaffinity(1, &mask); err != nil {
		return nil, os.NewSyscallError("sched_getaffinity", err)
	}
	for cpu, count := 0, mask.Count(); len(all) < count; cpu++ {
		if mask.IsSet(cpu) {
			all = append(all, cpu)
		}
	}
	return all, nil
}

// String spells the cores as the kernel and an OCI spec do, such as "0-3,6".
func (c CPUs) String() string {
	var parts []string
	for i := 0; i < len(c); i++ {
		first := c[i]
		for i+1 < len(c) && c[i+1] == c[i]+1 {
			i++
		}
		if first == c[i] {
			parts = append(parts, strconv.Itoa(first))
		} else {
			parts = append(parts, fmt.Sprintf("%d-%d", first, c[i]))
		}
	}
	return strings.Join(parts, ",")
}

// parseCPUs reads what String has written.
func parseCPUs(text string) (all CPUs) {
	for part := range strings.SplitSeq(strings.TrimSpace(text), ",") {
		var first, last int
		if n, _ := fmt.Sscanf(part, "%d-%d", &first, &last); n > 0 {
			for cpu := first; cpu <= max(first, last); cpu++ {
				all = append(all, cpu)
			}
		}
	}
	return all
}

// Confine puts every thread of a process on the cores.
func (c CPUs) Confine(pid int) error {
	var errs error
	for _, tid := range proctree.Threads(pid) {
		if err := c.ConfineThread(tid); err != nil {
			errs = err
		}
	}
	return errs
}

// ErrIgnored means that the kernel took a change of affinity, and did not make it.
var ErrIgnored = errors.New("a seccomp filter around kelp ignores sched_setaffinity")

// ConfineThread puts a thread on the cores, or the calling one if tid is 0.
func (c CPUs) ConfineThread(tid int) error {
	var want, before, after unix.CPUSet
	for _, cpu := range c {
		want.Set(cpu)
	}
	if unix.SchedGetaffinity(tid, &before) != nil || before == want {
		return nil
	}
	if err := unix.SchedSetaffinity(tid, &want); err != nil && !errors.Is(err, unix.ESRCH) {
		return os.NewSyscallError("sched_setaffinity", err)
	}
	if unix.SchedGetaffinity(tid, &after) == nil && after == before && after.Count() > len(c) {
		return ErrIgnored
	}
	return nil
}
