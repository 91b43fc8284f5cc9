package shim

import (
	"context"
	"fmt"
	"path/filepath"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/v2/core/mount"
	specs "github.com/opencontainers/runtime-spec/specs-go"

	"kelp/internal/contract/nodefs"
	"kelp/internal/node/runtime/direct"
	"kelp/internal/node/runtime/intercept"
	"kelp/internal/node/runtime/singleid"
	"kelp/internal/node/runtime/spec"
	"kelp/internal/node/runtime/tracer"
)

// fitUser checks that the container's user exists, or, on a node with a single
// ID, arranges for it to seem to.
func (s *service) fitUser(c *container, r *taskapi.CreateTaskRequest, config *specs.Spec) (err error) {
	if !singleid.Applies(s.node) {
		return spec.CheckUser(config, s.node)
	}
	// The user's home is in the image. containerd unmounts it with the bundle.
	root := filepath.Join(r.Bundle, "rootfs")
	if err := mount.All(mount.FromProto(r.Rootfs), root); err != nil {
		return err
	}
	r.Rootfs = nil
	c.ids, err = singleid.Fit(root, config, &s.tracer)
	return err
}

// takeCalls answers the system calls that the container's features need, if it has any.
func (s *service) takeCalls(ctx context.Context, c *container, id string, config *specs.Spec, features []intercept.Feature) (err error) {
	ctx = context.WithoutCancel(ctx)
	// Only the calls about IDs and about sockets are worth tracing a program for.
	var guard *tracer.Tracer
	if c.ids != nil {
		features, guard = append(features, c.ids.Feature(ctx)), &s.tracer
	}
	if direct.Asks(config) {
		pod, err := s.directSockets(config)
		if err != nil {
			return fmt.Errorf("prepare the pod's direct sockets: %w", err)
		}
		features, guard = append(features, pod.Feature()), &s.tracer
	}
	if len(features) > 0 {
		c.calls, err = intercept.Listen(ctx, nodefs.Run+"/seccomp-"+id, config.Linux, guard, features...)
	}
	return err
}

// directSockets are shared by the pod's containers, as its ports are.
func (s *service) directSockets(config *specs.Spec) (_ *direct.Pod, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.direct == nil {
		if s.direct, err = direct.Open(config); err == nil {
			s.stopper.RegisterCallback(s.direct.Close)
		}
	}
	return s.direct, err
}

// close lets go of a container that has ended, or could not be made.
func (c *container) close() {
	c.calls.Close()
	c.ids.Close()
}
