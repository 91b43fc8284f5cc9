// Package limits describes a container's limits, and shows them to its programs
// where no cgroup does. The runtime mounts plain files in the places of a cgroup's, and
// the node's monitor keeps them up to date.
package limits

import (
	"strconv"

	specs "github.com/opencontainers/runtime-spec/specs-go"
)

// Period is the time, in microseconds, of which a CPU limit allows a part.
const Period = 100_000

// Limits are a container's. A field is 0 where there is no limit.
type Limits struct {
	// Memory is in bytes.
	Memory uint64 `json:"memory,omitempty"`
	// Quota is the microseconds of CPU time in each Period.
	Quota uint64 `json:"quota,omitempty"`
}

// With returns the limits after an update, which leaves alone those that it does not name.
func (l Limits) With(r *specs.LinuxResources) Limits {
	if r == nil {
		return l
	}
	if r.Memory != nil && r.Memory.Limit != nil {
		l.Memory = uint64(max(*r.Memory.Limit, 0))
	}
	if r.CPU != nil && r.CPU.Quota != nil {
		l.Quota = uint64(max(*r.CPU.Quota, 0))
		if period := r.CPU.Period; period != nil && *period > 0 {
			l.Quota = (l.Quota*Period + *period - 1) / *period
		}
	}
	return l
}

// Of returns the limits in a spec that has not been fitted to the node.
func Of(s *specs.Spec) Limits {
	if s.Linux == nil {
		return Limits{}
	}
	return Limits{}.With(s.Linux.Resources)
}

// OfPod returns the CPU limit of a whole pod, from the spec of its sandbox.
func OfPod(s *specs.Spec) Limits {
	quota, _ := strconv.ParseInt(s.Annotations["io.kubernetes.cri.sandbox-cpu-quota"], 10, 64)
	period, _ := strconv.ParseUint(s.Annotations["io.kubernetes.cri.sandbox-cpu-period"], 10, 64)
	return Limits{}.With(&specs.LinuxResources{CPU: &specs.LinuxCPU{Quota: &quota, Period: &period}})
}

// Cores is the CPU limit, rounded up to whole cores.
func (l Limits) Cores() int { return int((l.Quota + Period - 1) / Period) }

// Narrows reports whether the CPU limit leaves a container fewer cores than all.
func (l Limits) Narrows(all CPUs) bool { return l.Quota > 0 && l.Cores() < len(all) }
