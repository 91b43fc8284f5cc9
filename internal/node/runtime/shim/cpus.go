package shim

import (
	"context"
	"runtime"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	specs "github.com/opencontainers/runtime-spec/specs-go"

	"kelp/internal/node/runtime/intercept"
	"kelp/internal/node/runtime/limits"
	"kelp/internal/sys/cgroup"
)

// keepCPUs keeps the programs of a container with a CPU limit on the cores that the
// monitor gives it. Their calls succeed, since many give up if they cannot choose a core.
func (s *service) keepCPUs(config *specs.Spec) {
	if !s.limits.Controls(cgroup.CPU) && limits.Of(config).Narrows(s.limits.CPUs) {
		intercept.Ignore(config.Linux, "sched_setaffinity")
	}
}

// cpusOf returns the cores for a container's next process. runc widens each process's
// affinity to every CPU, counting on a cpuset cgroup to narrow it again, which here
// would break out of a CPU limit, a taskset or a batch job's allocation.
func (s *service) cpusOf(id string) limits.CPUs {
	if c, err := s.container(id); err == nil {
		if cpus := limits.CPUsOf(c.bundle); cpus != nil {
			return cpus
		}
	}
	return s.limits.CPUs
}

// Start runs the runtime from a thread that is on the container's cores, since an older crun
// ignores the affinity in a process's spec, and passes on its own.
func (s *service) Start(ctx context.Context, r *taskapi.StartRequest) (*taskapi.StartResponse, error) {
	if cpus := s.cpusOf(r.ID); r.ExecID != "" && len(cpus) < len(s.limits.CPUs) {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		// The monitor reports a host on which this fails.
		_ = cpus.ConfineThread(0)
		defer func() { _ = s.limits.CPUs.ConfineThread(0) }()
	}
	return s.TTRPCTaskService.Start(ctx, r)
}
