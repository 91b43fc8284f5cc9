package containerd

import (
	"maps"
	"slices"

	containers "github.com/containerd/containerd/api/services/containers/v1"
	"github.com/containerd/containerd/v2/core/metadata"
	"github.com/containerd/containerd/v2/core/sandbox"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/plugins"
	"github.com/containerd/containerd/v2/plugins/services"
	"github.com/containerd/plugin"
	"github.com/containerd/plugin/registry"

	"kelp/internal/node/runtime/podusers"
)

// fitForPodUsers puts the parts of podusers in their places among upstream's plugins.
func fitForPodUsers(users *podusers.Manager, snapshotter string) {
	wrap(uri(plugins.SnapshotPlugin, snapshotter), func(ic *plugin.InitContext, s snapshots.Snapshotter) (any, error) {
		// With this, CRI leaves a pod's IDs to the snapshotter.
		ic.Meta.Capabilities = append(ic.Meta.Capabilities, "remap-ids")
		return s, nil
	})
	wrap(uri(plugins.ServicePlugin, services.SnapshotsService), func(ic *plugin.InitContext, all map[string]snapshots.Snapshotter) (any, error) {
		db, err := single[*metadata.DB](ic, plugins.MetadataPlugin)
		if err != nil {
			return nil, err
		}
		all = maps.Clone(all)
		all[snapshotter] = users.Snapshotter(all[snapshotter], metadata.NewLeaseManager(db))
		return all, nil
	})
	wrap(uri(plugins.ServicePlugin, services.ContainersService), func(_ *plugin.InitContext, c containers.ContainersClient) (any, error) {
		return podusers.ContainerStore(c), nil
	})
	wrap(uri(plugins.SandboxStorePlugin, "local"), func(_ *plugin.InitContext, s sandbox.Store) (any, error) {
		return podusers.SandboxStore(s), nil
	})
}

// wrap makes a registered plugin's instance pass through change. It panics if
// there is no such plugin, as the start does if the instance is no T.
func wrap[T any](uri string, change func(*plugin.InitContext, T) (any, error)) {
	all := registry.Graph(func(*plugin.Registration) bool { return false })
	if !slices.ContainsFunc(all, func(r plugin.Registration) bool { return r.URI() == uri }) {
		panic("containerd has no plugin " + uri + " for kelp to wrap")
	}
	registry.Reset()
	for _, r := range all {
		if upstream := r.InitFn; r.URI() == uri {
			r.InitFn = func(ic *plugin.InitContext) (any, error) {
				instance, err := upstream(ic)
				if err != nil {
					return nil, err
				}
				return change(ic, instance.(T))
			}
		}
		registry.Register(&r)
	}
}
