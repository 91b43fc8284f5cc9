package shim

import (
	"context"
	"path/filepath"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/v2/core/mount"
	specs "github.com/opencontainers/runtime-spec/specs-go"

	"kelp/internal/runtime/singleid"
	"kelp/internal/runtime/spec"
)

// fitUser checks that the container's user exists, or, on a node with a single
// ID, arranges for it to seem to. The result is nil on any other node.
func (s *service) fitUser(ctx context.Context, r *taskapi.CreateTaskRequest, config *specs.Spec) (*singleid.Container, error) {
	if !singleid.Applies(s.node) {
		return nil, spec.CheckUser(config, s.node)
	}
	// The user's home is in the image. containerd unmounts it with the bundle.
	root := filepath.Join(r.Bundle, "rootfs")
	if err := mount.All(mount.FromProto(r.Rootfs), root); err != nil {
		return nil, err
	}
	r.Rootfs = nil
	return singleid.Fit(ctx, r.ID, root, config)
}
