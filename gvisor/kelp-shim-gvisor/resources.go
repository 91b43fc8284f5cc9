package main

import (
	"context"
	"encoding/json"
	"syscall"
	"time"

	stats "github.com/containerd/cgroups/stats/v1"
	"github.com/containerd/containerd/runtime/v2/task"
	"github.com/containerd/errdefs"
	"github.com/containerd/log"
	"github.com/containerd/typeurl"
	"github.com/gogo/protobuf/types"
	specs "github.com/opencontainers/runtime-spec/specs-go"
)

// memoryPeriod is how often a container with a memory limit is looked at.
const memoryPeriod = time.Second

// Stats reports what the container uses.
func (s *service) Stats(ctx context.Context, _ *task.StatsRequest) (*task.StatsResponse, error) {
	m := s.meter.Load()
	if m == nil {
		return nil, errdefs.ToGRPCf(errdefs.ErrFailedPrecondition, "the container has not been created")
	}
	e, cpu, err := m.read(ctx)
	if err != nil {
		return nil, errdefs.ToGRPCf(errdefs.ErrNotFound, "%v", err)
	}
	// CRI looks here for the reason when a container has been killed.
	var oom stats.MemoryOomControl
	if s.overLimit.Load() {
		oom.OomKill = 1
	}
	data, err := typeurl.MarshalAny(&stats.Metrics{
		MemoryOomControl: &oom,
		CPU:              &stats.CPUStat{Usage: &stats.CPUUsage{Total: uint64(cpu)}},
		Memory:           &stats.MemoryStat{Usage: &stats.MemoryEntry{Usage: e.Event.Data.Memory.Usage.Usage, Limit: s.memoryLimit.Load()}},
		Pids:             &stats.PidsStat{Current: e.Event.Data.Pids.Current},
	})
	return &task.StatsResponse{Stats: data}, err
}

// Update takes a new memory limit. Only the pod's cgroup enforces the others, and
// upstream's refusal would make the kubelet retry a resize for ever.
func (s *service) Update(_ context.Context, r *task.UpdateTaskRequest) (*types.Empty, error) {
	var resources specs.LinuxResources
	if err := json.Unmarshal(r.Resources.GetValue(), &resources); err != nil {
		return nil, errdefs.ToGRPCf(errdefs.ErrInvalidArgument, "read the resources: %v", err)
	}
	s.limitMemory(&resources)
	return &types.Empty{}, nil
}

// limitMemory holds the container to the limit in r, if there is one. The host's
// kernel cannot: to it the sandbox's containers are all one.
func (s *service) limitMemory(r *specs.LinuxResources) {
	if r == nil || r.Memory == nil || r.Memory.Limit == nil || *r.Memory.Limit <= 0 {
		return
	}
	if s.memoryLimit.Swap(uint64(*r.Memory.Limit)) == 0 {
		go s.watchMemory(context.Background())
	}
}

// watchMemory runs until it kills the container, or the shim ends with it.
func (s *service) watchMemory(ctx context.Context) {
	for range time.Tick(memoryPeriod) {
		m := s.meter.Load()
		if m == nil || !m.exceeds(ctx, s.memoryLimit.Load()) {
			continue
		}
		s.overLimit.Store(true)
		_, err := s.Kill(ctx, &task.KillRequest{ID: m.container, Signal: uint32(syscall.SIGKILL), All: true})
		if err == nil {
			return
		}
		log.G(ctx).WithError(err).Warn("kill a container that has passed its memory limit")
	}
}
