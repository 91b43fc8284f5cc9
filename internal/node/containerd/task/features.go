package task

import (
	"context"
	"fmt"
	"slices"

	"github.com/containerd/containerd/api/types"
	"github.com/containerd/log"
	"github.com/containerd/typeurl/v2"
	specs "github.com/opencontainers/runtime-spec/specs-go"
)

// PluginInfo tells CRI what the runtime can do.
func (m *Manager) PluginInfo(ctx context.Context, request any) (any, error) {
	if r, ok := request.(*types.RuntimeRequest); !ok || r.RuntimePath != RuntimeType {
		return m.upstream.PluginInfo(ctx, request)
	}
	info := &types.RuntimeInfo{Name: RuntimeType}
	features, err := m.features()
	if err != nil {
		// crun before 1.9 has no such command, and CRI then offers nothing that needs a feature.
		log.G(ctx).WithError(err).Debug("ask for the runtime's features")
		return info, nil
	}
	info.Features, err = typeurl.MarshalAnyToProto(features)
	return info, err
}

// checkFeatures refuses ID-mapped mounts if the runtime would ignore their mappings.
func (m *Manager) checkFeatures(config *specs.Spec) error {
	if !slices.ContainsFunc(config.Mounts, func(m specs.Mount) bool { return len(m.UIDMappings)+len(m.GIDMappings) > 0 }) {
		return nil
	}
	features, err := m.features()
	if err != nil {
		return fmt.Errorf("ask whether %s supports ID-mapped mounts: %w", m.runtime.Command, err)
	}
	if linux := features.Linux; linux != nil && linux.MountExtensions != nil && linux.MountExtensions.IDMap != nil {
		if enabled := linux.MountExtensions.IDMap.Enabled; enabled != nil && *enabled {
			return nil
		}
	}
	return fmt.Errorf("%s does not support ID-mapped mounts", m.runtime.Command)
}
