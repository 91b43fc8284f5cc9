package gvisor

import (
	"math/rand/v2"
	"os"

	specs "github.com/opencontainers/runtime-spec/specs-go"

	"kelp/internal/node/runtime/limits"
	"kelp/internal/node/runtime/spec"
	"kelp/internal/sys/cgroup"
)

// showLimits lets a container see its memory limit, and a sandbox its pod's CPU limit.
// gVisor has as many cores as it starts on, so the shim, this process's parent, is put on
// that many. The monitor then chooses which cores the sandbox has, and reports a failure.
func showLimits(s *specs.Spec, bundle string) error {
	if !spec.IsSandbox(s) {
		return limits.MountInSandbox(s, bundle)
	}
	node, err := limits.ThisNode()
	if limit := limits.OfPod(s); err == nil && !node.Controls(cgroup.CPU) && limit.Narrows(node.CPUs) {
		_ = node.CPUs[rand.IntN(len(node.CPUs)-limit.Cores()+1):][:limit.Cores()].Confine(os.Getppid())
	}
	return err
}
