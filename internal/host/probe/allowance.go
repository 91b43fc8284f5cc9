package probe

import (
	"fmt"
	"io/fs"
	"math"
	"os"
	"path"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/plan"
	"kelp/internal/sys/cgroup"
)

// allowance finds the share of the machine that this process has, by its CPU
// affinity and by the limits of its cgroups.
func allowance() plan.Allowance {
	membership, _ := os.ReadFile("/proc/self/cgroup")
	cpus, memory := cgroupLimits(os.DirFS(cgroup.Mount), string(membership))
	var a plan.Allowance
	// NumCPU counts the affinity, which a cpuset narrows too.
	if usable := int(max(1, min(cpus, float64(runtime.NumCPU())))); usable < onlineCPUs() {
		a.CPUs = usable
	}
	var machine unix.Sysinfo_t
	if unix.Sysinfo(&machine) == nil && memory < float64(machine.Totalram)*float64(machine.Unit) {
		a.MemoryBytes = uint64(memory)
	}
	return a
}

func onlineCPUs() int {
	stat, _ := os.ReadFile("/proc/stat")
	return strings.Count(string(stat), "\ncpu")
}

// cgroupLimits returns the lowest limits, in CPUs and bytes, on the way up from
// each cgroup in a /proc/PID/cgroup, of either version. No limit is infinity.
func cgroupLimits(mount fs.FS, membership string) (cpus, memory float64) {
	cpus, memory = math.Inf(1), math.Inf(1)
	for line := range strings.Lines(membership) {
		f := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(f) != 3 {
			continue
		}
		// A container may have only the end of the path mounted, as the top.
		for dir := path.Clean("/" + f[2]); ; dir = path.Dir(dir) {
			number := func(hierarchy, file string, index int) float64 {
				return limitIn(mount, path.Join(".", hierarchy, dir, file), index)
			}
			quota, period := math.Inf(1), 0.0
			switch controllers := strings.Split(f[1], ","); {
			case f[1] == "":
				memory = min(memory, number("", "memory.max", 0), number("", "memory.high", 0))
				quota, period = number("", "cpu.max", 0), number("", "cpu.max", 1)
			case slices.Contains(controllers, cgroup.Memory):
				memory = min(memory, number(cgroup.Memory, "memory.limit_in_bytes", 0))
			case slices.Contains(controllers, cgroup.CPU):
				quota, period = number(cgroup.CPU, "cpu.cfs_quota_us", 0), number(cgroup.CPU, "cpu.cfs_period_us", 0)
			}
			if !math.IsInf(quota, 1) && !math.IsInf(period, 1) {
				cpus = min(cpus, quota/period)
			}
			if dir == "/" {
				break
			}
		}
	}
	return cpus, memory
}

// limitIn reads a word of a file. "max", -1 and a missing file are all no limit.
func limitIn(mount fs.FS, name string, index int) float64 {
	text, _ := fs.ReadFile(mount, name)
	if words := strings.Fields(string(text)); index < len(words) {
		if n, err := strconv.ParseUint(words[index], 10, 64); err == nil && n > 0 {
			return float64(n)
		}
	}
	return math.Inf(1)
}

func (c Capabilities) checkAllowance() Check {
	const name, needed = "capacity", 1 << 30
	cpus, memory := "all CPUs", "all memory"
	if c.Allowance.CPUs > 0 {
		cpus = fmt.Sprintf("%d of the CPUs", c.Allowance.CPUs)
	}
	if c.Allowance.MemoryBytes > 0 {
		memory = fmt.Sprintf("%d MiB of the memory", c.Allowance.MemoryBytes>>20)
	}
	detail := fmt.Sprintf("kelp was started with %s and %s of this machine", cpus, memory)
	if c.Allowance.MemoryBytes > 0 && c.Allowance.MemoryBytes < needed {
		return Check{Name: name, Level: Warning, Detail: detail + ", which leaves little for pods", Remedy: "give the job or container 2 GiB or more"}
	}
	return Check{Name: name, Level: OK, Detail: detail}
}
