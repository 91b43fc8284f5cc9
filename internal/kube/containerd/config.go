package containerd

import (
	srvconfig "github.com/containerd/containerd/v2/cmd/containerd/server/config"
	"github.com/containerd/containerd/v2/plugins"
	"github.com/containerd/containerd/v2/version"
	"github.com/containerd/plugin"

	"kelp/internal/config"
	"kelp/internal/image"
	"kelp/internal/layout"
	"kelp/internal/plan"
)

// table is one plugin's settings. Their types are internal to containerd, so a
// test decodes these tables into them strictly.
type table = map[string]any

func uri(kind plugin.Type, id string) string { return kind.String() + "." + id }

func serverConfig(n *plan.Node) *srvconfig.Config {
	return &srvconfig.Config{
		Version: version.ConfigVersion,
		Root:    layout.ContainerdRoot,
		State:   layout.ContainerdState,
		// Upstream only warns when a plugin fails, unless it is named here.
		RequiredPlugins: []string{
			uri(plugins.SnapshotPlugin, n.Snapshotter),
			uri(plugins.GRPCPlugin, "cri"),
			uri(plugins.ServerPlugin, "grpc"),
			uri(plugins.ServerPlugin, "ttrpc"),
		},
		DisabledPlugins: []string{uri(plugins.SnapshotPlugin, otherSnapshotter[n.Snapshotter])},
		Plugins: table{
			uri(plugins.ServerPlugin, "grpc"):  table{"address": layout.ContainerdSocket},
			uri(plugins.ServerPlugin, "ttrpc"): table{"address": layout.ContainerdSocket + ".ttrpc"},
			uri(plugins.CRIServicePlugin, "images"): table{
				"snapshotter":   n.Snapshotter,
				"pinned_images": table{"sandbox": image.Pause},
			},
			uri(plugins.CRIServicePlugin, "runtime"): table{
				"disable_apparmor":       true,
				"restrict_oom_score_adj": true,
				"enable_criu":            false,
				// Each collection walks /proc, and the kubelet asks no more often.
				"stats_collect_period": "10s",
				"cni": table{
					"bin_dirs":              []string{layout.CNIBin},
					"conf_dir":              layout.CNIConfig,
					"use_internal_loopback": true,
				},
				"containerd": table{"default_runtime_name": "runc", "runtimes": runtimes(n)},
			},
		},
	}
}

var otherSnapshotter = map[string]string{"overlayfs": "native", "native": "overlayfs"}

// runtimes returns the handlers that a RuntimeClass can name.
func runtimes(n *plan.Node) table {
	binary := layout.Bin + "/runc"
	if n.Config.Runtime == config.Crun {
		binary = layout.Crun
	}
	return table{
		config.GVisorHandler: gvisorHandler(),
		"runc": table{
			"runtime_type":             plugins.RuntimeRuncV2,
			"runtime_path":             layout.Bin + "/kelp-shim",
			"sandboxer":                "podsandbox",
			"disable_pause_image_pull": true,
			"options": table{
				"BinaryName": binary,
				// A user may have only 200 keys, and each container would take one.
				"NoNewKeyring": true,
			},
		},
	}
}
