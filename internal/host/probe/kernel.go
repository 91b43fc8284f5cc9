package probe

import (
	"fmt"
	"io/fs"
	"math"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/plan"
	"kelp/internal/sys/cgroup"
)

// probeKernel finds what the kernel offers for sharing CPU time and processes without cgroups.
func probeKernel(processes uint64) plan.Kernel {
	root := os.DirFS("/")
	membership, _ := os.ReadFile("/proc/self/cgroup")
	// Older kernels report no slice, and ignore the one that they are given.
	attr, err := unix.SchedGetAttr(0, 0)
	return plan.Kernel{
		MaxProcesses: maxProcesses(root, string(membership), processes),
		TimeSlices:   err == nil && attr.Runtime > 0,
		Autogroup:    limitIn(root, "proc/sys/kernel/sched_autogroup_enabled", 0) == 1,
	}
}

// maxProcesses returns the lowest of the limits on the user's processes: their own, the
// machine's, and those of the cgroups in a /proc/PID/cgroup.
func maxProcesses(root fs.FS, membership string, own uint64) uint64 {
	limit := min(float64(own), math.MaxInt32, limitIn(root, "proc/sys/kernel/pid_max", 0), limitIn(root, "proc/sys/kernel/threads-max", 0))
	for line := range strings.Lines(membership) {
		f := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(f) != 3 || f[1] != "" && !slices.Contains(strings.Split(f[1], ","), cgroup.PIDs) {
			continue
		}
		for dir := path.Clean("/" + f[2]); ; dir = path.Dir(dir) {
			limit = min(limit, limitIn(root, path.Join(".", cgroup.Mount, f[1], dir, "pids.max"), 0))
			if dir == "/" {
				break
			}
		}
	}
	return uint64(limit)
}

// ownsPIDMax reports whether kernel.pid_max belongs to the new PID namespace of this process,
// and writes nothing to find out. The file then belongs to the namespace's root, while the
// settings of the whole machine belong to the machine's.
func ownsPIDMax() bool {
	var own, machines unix.Stat_t
	return unix.Stat("/proc/sys/kernel/pid_max", &own) == nil && unix.Stat("/proc/sys/kernel/threads-max", &machines) == nil &&
		own.Uid == uint32(os.Geteuid()) && own.Uid != machines.Uid
}

// DescribeProcesses says what holds back a pod that forks. It is empty for a node of an earlier kelp.
func DescribeProcesses(controllers []string, k plan.Kernel) string {
	total := fmt.Sprintf("you may have %d; ", k.MaxProcesses)
	switch {
	case k == plan.Kernel{}:
		return ""
	case slices.Contains(controllers, cgroup.PIDs):
		return total + "podPidsLimit holds for each pod"
	case k.OwnPIDMax:
		return total + "podPidsLimit holds for each container"
	}
	return total + "podPidsLimit holds only for gVisor pods before Linux 6.14, so a fork loop can keep other pods from forking"
}

// DescribePriority says how well the node is protected from busy pods.
func DescribePriority(controllers []string, k plan.Kernel) string {
	if k == (plan.Kernel{}) {
		return ""
	}
	text := "pods give way to the control plane"
	if !slices.Contains(controllers, cgroup.CPU) {
		text += " and to other programs"
		if k.Autogroup {
			text += "; the kernel weighs sessions, so a pod that keeps starting new ones can take more"
		}
	}
	if !k.TimeSlices {
		text += "; before Linux 6.12, busy pods can delay a call of the API by some milliseconds"
	}
	return text
}
