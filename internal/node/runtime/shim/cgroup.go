package shim

import (
	"context"
	"encoding/json"
	"slices"

	"github.com/containerd/cgroups/v3/cgroup2"
	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/typeurl/v2"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/types/known/emptypb"

	"kelp/internal/node/runtime/spec"
	"kelp/internal/sys/cgroup"
)

// kernelCountsMemory reports whether containers' cgroups count and limit their memory.
func (s *service) kernelCountsMemory() bool { return slices.Contains(s.controllers, cgroup.Memory) }

// cgroupStats reports the kernel's figures. They include its OOM kills, which
// CRI looks up when a container has been killed, so nothing need watch for them.
func cgroupStats(path string) (*taskapi.StatsResponse, error) {
	group, err := cgroup2.Load(path)
	if err != nil {
		return nil, err
	}
	figures, err := group.Stat()
	if err != nil {
		return nil, err
	}
	data, err := typeurl.MarshalAnyToProto(figures)
	return &taskapi.StatsResponse{Stats: data}, err
}

// updateCgroup passes on those of the new limits that the node has a controller for.
func (s *service) updateCgroup(ctx context.Context, r *taskapi.UpdateTaskRequest, resources *specs.LinuxResources) (_ *emptypb.Empty, err error) {
	if len(s.controllers) == 0 {
		return &emptypb.Empty{}, nil
	}
	spec.FitResources(resources, s.controllers)
	if r.Resources.Value, err = json.Marshal(resources); err != nil {
		return nil, err
	}
	return s.TTRPCTaskService.Update(ctx, r)
}
