package shim

import (
	"errors"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"kelp/internal/node/runtime/proctree"
)

// cpuSet is the CPUs that kelp was started on. runc widens each process's
// affinity to every CPU, counting on a cpuset cgroup to narrow it again, which
// here would break out of a taskset or a batch job's allocation.
type cpuSet struct{ unix.CPUSet }

func ownCPUs() (cpuSet, error) {
	var s cpuSet
	err := unix.SchedGetaffinity(0, &s.CPUSet)
	return s, os.NewSyscallError("sched_getaffinity", err)
}

// confine puts a created container back on the set, before its program runs.
func (s *cpuSet) confine(pid int) error {
	for _, tid := range proctree.Threads(pid) {
		if err := unix.SchedSetaffinity(tid, &s.CPUSet); err != nil && !errors.Is(err, unix.ESRCH) {
			return os.NewSyscallError("sched_setaffinity", err)
		}
	}
	return nil
}

// String spells the set as an OCI spec does.
func (s *cpuSet) String() string {
	var list []string
	for cpu, count := 0, s.Count(); len(list) < count; cpu++ {
		if s.IsSet(cpu) {
			list = append(list, strconv.Itoa(cpu))
		}
	}
	return strings.Join(list, ",")
}
