package shim

import (
	"context"
	"encoding/json"

	"github.com/containerd/cgroups/v3/cgroup2"
	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/errdefs"
	"github.com/containerd/errdefs/pkg/errgrpc"
	"github.com/containerd/typeurl/v2"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/types/known/emptypb"

	"kelp/internal/node/runtime/spec"
	"kelp/internal/sys/cgroup"
)

// Stats reports the kernel's figures. They include its OOM kills, which CRI looks up
// when a container has been killed, so nothing need watch for them.
func (s *service) Stats(_ context.Context, r *taskapi.StatsRequest) (*taskapi.StatsResponse, error) {
	c, err := s.container(r.ID)
	if err != nil {
		return nil, err
	} else if !s.limits.Controls(cgroup.Memory) {
		return nil, errgrpc.ToGRPCf(errdefs.ErrNotImplemented, "the node's monitor measures container %s", r.ID)
	}
	group, err := cgroup2.Load(c.cgroup)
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

// Update passes on those of the new limits that the node has a controller for. The
// node's monitor enforces the others.
func (s *service) Update(ctx context.Context, r *taskapi.UpdateTaskRequest) (_ *emptypb.Empty, err error) {
	if len(s.controllers) == 0 {
		return &emptypb.Empty{}, nil
	}
	var resources specs.LinuxResources
	if err := json.Unmarshal(r.GetResources().GetValue(), &resources); err != nil {
		return nil, errgrpc.ToGRPCf(errdefs.ErrInvalidArgument, "read the resources: %v", err)
	}
	spec.FitResources(&resources, s.controllers)
	if r.Resources.Value, err = json.Marshal(resources); err != nil {
		return nil, err
	}
	return s.TTRPCTaskService.Update(ctx, r)
}
