package spec

import (
	"maps"
	"slices"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"

	"kelp/internal/sys/cgroup"
)

// FitCgroups keeps what the node's cgroup controllers can carry out.
func FitCgroups(s *specs.Spec, controllers []string) {
	if len(controllers) == 0 {
		DropCgroups(s)
	} else if s.Linux.Resources != nil {
		FitResources(s.Linux.Resources, controllers)
	}
}

// DropCgroups removes all that needs a cgroup. A rootless runtime does without
// one only when the spec names neither a path nor a limit.
func DropCgroups(s *specs.Spec) {
	s.Linux.CgroupsPath = ""
	s.Linux.Resources = nil
}

// FitResources removes the limits that have no controller; runc would fail on them.
func FitResources(r *specs.LinuxResources, controllers []string) {
	lacks := func(controller string) bool { return !slices.Contains(controllers, controller) }
	// Device rules need the host's root. The node has only harmless devices.
	r.Devices, r.HugepageLimits, r.Rdma, r.Network = nil, nil, nil, nil
	if r.CPU != nil && lacks(cgroup.CPU) {
		r.CPU = &specs.LinuxCPU{Cpus: r.CPU.Cpus, Mems: r.CPU.Mems}
	}
	if r.CPU != nil && lacks("cpuset") {
		r.CPU.Cpus, r.CPU.Mems = "", ""
	}
	if lacks(cgroup.Memory) {
		r.Memory = nil
	}
	if lacks(cgroup.PIDs) {
		r.Pids = nil
	}
	if lacks("io") {
		r.BlockIO = nil
	}
	maps.DeleteFunc(r.Unified, func(file, _ string) bool {
		controller, _, _ := strings.Cut(file, ".")
		return lacks(controller)
	})
}
