package main

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"sync/atomic"

	"github.com/containerd/containerd/mount"
	"github.com/containerd/containerd/runtime/v2/shim"
	"github.com/containerd/containerd/runtime/v2/task"
	"github.com/containerd/log"
	"github.com/containerd/typeurl"
	"github.com/gogo/protobuf/types"
	"gvisor.dev/gvisor/pkg/shim/v1/runtimeoptions"
)

// service is the task service of one container.
type service struct {
	shim.Shim
	helper func(args ...string) error
	events shim.Publisher
	// oomKills counts those in the pod, of which earlierKills came before this container.
	oomKills     func() uint64
	earlierKills atomic.Uint64
}

// Create has the bundle fitted to the node before runsc reads it.
func (s *service) Create(ctx context.Context, r *task.CreateTaskRequest) (_ *task.CreateTaskResponse, err error) {
	// The helper may have to ID-map the root, so upstream would mount it too late.
	root := filepath.Join(r.Bundle, "rootfs")
	defer func() {
		if err != nil {
			s.release(ctx, r.ID)
			err = errors.Join(err, mount.UnmountAll(root, 0))
		}
	}()
	for _, m := range r.Rootfs {
		if err := (&mount.Mount{Type: m.Type, Source: m.Source, Options: m.Options}).Mount(root); err != nil {
			return nil, fmt.Errorf("mount the container's root: %w", err)
		}
	}
	r.Rootfs = nil
	if err := s.helper("fit", r.ID, r.Bundle); err != nil {
		return nil, err
	}
	s.earlierKills.Store(s.oomKills())
	// The helper has left runsc's settings in the bundle.
	r.Options, err = typeurl.MarshalAny(&runtimeoptions.Options{TypeUrl: runtimeType + ".options", ConfigPath: filepath.Join(r.Bundle, "runsc.toml")})
	if err != nil {
		return nil, err
	}
	return s.Shim.Create(ctx, r)
}

// Update leaves new limits to the node's monitor. Upstream's refusal would make the
// kubelet retry a resize for ever.
func (*service) Update(context.Context, *task.UpdateTaskRequest) (*types.Empty, error) {
	return &types.Empty{}, nil
}

// Delete frees a sandbox's IDs and holders along with the sandbox.
func (s *service) Delete(ctx context.Context, r *task.DeleteRequest) (*task.DeleteResponse, error) {
	deleted, err := s.Shim.Delete(ctx, r)
	if err == nil && r.ExecID == "" {
		s.release(ctx, r.ID)
	}
	return deleted, err
}

// release may fail without harm: IDs are also free once their bundle is gone,
// which is how those of a shim that died come back.
func (s *service) release(ctx context.Context, id string) {
	if err := s.helper("release", id); err != nil {
		log.G(ctx).WithError(err).Warn("free the sandbox's IDs")
	}
}
