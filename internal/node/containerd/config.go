package containerd

import (
	srvconfig "github.com/containerd/containerd/v2/cmd/containerd/server/config"
	"github.com/containerd/containerd/v2/plugins"
	"github.com/containerd/containerd/v2/version"
	"github.com/containerd/plugin"

	"kelp/internal/contract/config"
	"kelp/internal/contract/direct"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/containerd/image"
	"kelp/internal/node/containerd/task"
)

// table is one plugin's settings. Their types are internal to containerd, so a
// test decodes these tables into them strictly.
type table = map[string]any

func uri(kind plugin.Type, id string) string { return kind.String() + "." + id }

func serverConfig(n *plan.Node) *srvconfig.Config {
	return &srvconfig.Config{
		Version: version.ConfigVersion,
		Root:    nodefs.ContainerdRoot,
		State:   nodefs.ContainerdState,
		// Upstream only warns when a plugin fails, unless it is named here.
		RequiredPlugins: []string{
			uri(plugins.SnapshotPlugin, n.Snapshotter),
			uri(plugins.MetadataPlugin, "bolt"),
			uri(plugins.GRPCPlugin, "cri"),
			uri(plugins.ServerPlugin, "grpc"),
			uri(plugins.ServerPlugin, "ttrpc"),
		},
		DisabledPlugins: []string{uri(plugins.SnapshotPlugin, otherSnapshotter[n.Snapshotter])},
		Plugins: table{
			uri(plugins.ServerPlugin, "grpc"):  table{"address": nodefs.ContainerdSocket},
			uri(plugins.ServerPlugin, "ttrpc"): table{"address": nodefs.ContainerdSocket + ".ttrpc"},
			// The host's trial has used this option. Upstream would leave it out on a tmpfs,
			// and no folder of an image could then be removed.
			uri(plugins.SnapshotPlugin, "overlayfs"): table{"mount_options": []string{"userxattr"}},
			uri(plugins.CRIServicePlugin, "images"): table{
				"snapshotter":   n.Snapshotter,
				"pinned_images": table{"sandbox": image.Pause},
			},
			uri(plugins.CRIServicePlugin, "runtime"): table{
				"disable_apparmor":       true,
				"restrict_oom_score_adj": true,
				"enable_criu":            false,
				// The kubelet asks no more often.
				"stats_collect_period": "10s",
				"cni": table{
					"bin_dirs":              []string{nodefs.CNIBin},
					"conf_dir":              nodefs.CNIConfig,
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
	annotations := []string{}
	if n.Config.Network.DirectSockets {
		annotations = append(annotations, direct.Annotation)
	}
	return table{
		config.GVisorHandler: gvisorHandler(),
		"runc": table{
			"runtime_type":             task.RuntimeType,
			"sandboxer":                "podsandbox",
			"disable_pause_image_pull": true,
			"pod_annotations":          annotations,
		},
	}
}
