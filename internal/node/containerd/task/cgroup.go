package task

import (
	"context"
	"encoding/json"
	"fmt"

	"github.com/containerd/cgroups/v3/cgroup2"
	"github.com/containerd/containerd/v2/pkg/protobuf/types"
	"github.com/containerd/errdefs"
	"github.com/containerd/typeurl/v2"
	specs "github.com/opencontainers/runtime-spec/specs-go"

	"kelp/internal/node/runtime/spec"
	"kelp/internal/sys/cgroup"
)

// Stats reports the kernel's figures. They include its OOM kills, which CRI looks up
// when a container has been killed, so nothing need watch for them.
func (t *task) Stats(context.Context) (*types.Any, error) {
	if !t.manager.limits.Controls(cgroup.Memory) {
		return nil, fmt.Errorf("the node's monitor measures container %s: %w", t.ID(), errdefs.ErrNotImplemented)
	}
	group, err := cgroup2.Load(t.cgroup)
	if err != nil {
		return nil, err
	}
	figures, err := group.Stat()
	if err != nil {
		return nil, err
	}
	return typeurl.MarshalAnyToProto(figures)
}

// Update passes on those of the new limits that the node has a controller for. The
// node's monitor enforces the others.
func (t *task) Update(ctx context.Context, limits *types.Any, _ map[string]string) error {
	controllers := t.manager.limits.Controllers
	if len(controllers) == 0 {
		return nil
	}
	var resources specs.LinuxResources
	if err := json.Unmarshal(limits.GetValue(), &resources); err != nil {
		return fmt.Errorf("read the resources: %w: %w", err, errdefs.ErrInvalidArgument)
	}
	spec.FitResources(&resources, controllers)
	return t.manager.runtime.Update(ctx, t.ID(), &resources)
}
