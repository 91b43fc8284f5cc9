package shim

import (
	"cmp"
	"context"
	"math"

	"github.com/containerd/cgroups/v3/cgroup2/stats"
	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/typeurl/v2"

	"kelp/internal/node/runtime/proctree"
)

// Stats reports what the container's processes use.
func (s *service) Stats(_ context.Context, r *taskapi.StatsRequest) (*taskapi.StatsResponse, error) {
	c, err := s.container(r.ID)
	if err != nil {
		return nil, err
	}
	if s.kernelCountsMemory() {
		return cgroupStats(c.cgroup)
	}
	figures := metrics(c.processes.Usage(), c.memoryLimit.Load())
	// CRI looks here for the reason when a container has been killed.
	figures.MemoryEvents = &stats.MemoryEvents{OomKill: c.memoryWatch.kills.Load()}
	data, err := typeurl.MarshalAnyToProto(figures)
	if err != nil {
		return nil, err
	}
	return &taskapi.StatsResponse{Stats: data}, nil
}

// metrics gives usage the shape of a cgroup's figures, which is what CRI reads.
func metrics(u proctree.Usage, memoryLimit uint64) *stats.Metrics {
	return &stats.Metrics{
		Pids: &stats.PidsStat{Current: u.Threads},
		CPU: &stats.CPUStat{
			UsageUsec:  uint64((u.User + u.System).Microseconds()),
			UserUsec:   uint64(u.User.Microseconds()),
			SystemUsec: uint64(u.System.Microseconds()),
		},
		Memory: &stats.MemoryStat{
			Usage:      u.Resident,
			UsageLimit: cmp.Or(memoryLimit, math.MaxUint64),
			Anon:       u.Anon,
			File:       u.File + u.Shared,
			FileMapped: u.File + u.Shared,
			Shmem:      u.Shared,
			SwapUsage:  u.Swap,
			Pgfault:    u.MinorFaults + u.MajorFaults,
			Pgmajfault: u.MajorFaults,
		},
	}
}
