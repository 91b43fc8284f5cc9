package containerd

import (
	"context"
	"path/filepath"
	"slices"

	"github.com/containerd/containerd/v2/core/sandbox"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/containerd/v2/pkg/netns"
	"github.com/containerd/containerd/v2/plugins"
	"github.com/containerd/log"
	"github.com/containerd/plugin"

	"kelp/internal/node/containerd/task"
	"kelp/internal/node/runtime/podusers"
)

// sweepNetns removes, before CRI starts, the network namespaces that no sandbox
// knows of. Upstream makes one before it records it, so a kill can strand it.
func sweepNetns() {
	wrap(uri(plugins.SandboxStorePlugin, "local"), func(ic *plugin.InitContext, s sandbox.Store) (any, error) {
		if err := removeStrayNetns(ic.Context, s); err != nil {
			log.G(ic.Context).WithError(err).Warn("remove stray network namespaces")
		}
		return s, nil
	})
}

func removeStrayNetns(ctx context.Context, store sandbox.Store) error {
	stray, err := filepath.Glob("/var/run/netns/cni-*")
	if err != nil || len(stray) == 0 {
		return err
	}
	sandboxes, err := store.List(namespaces.WithNamespace(ctx, task.Namespace))
	if err != nil {
		return err
	}
	for _, sb := range sandboxes {
		path, err := podusers.NetnsOf(sb)
		if err != nil {
			return err
		}
		stray = slices.DeleteFunc(stray, func(p string) bool { return p == path })
	}
	for _, path := range stray {
		if err := netns.LoadNetNS(path).Remove(); err != nil {
			return err
		}
	}
	return nil
}
