package containerd

import (
	"kelp/internal/config"
	"kelp/internal/layout"
	"kelp/internal/runtime/gvisor"
)

// gvisorHandler has no options: upstream would read them as runc's for a pod
// with hostUsers: false, and fail. The shim makes its own.
func gvisorHandler() table {
	return table{
		"runtime_type":             gvisor.RuntimeType,
		"runtime_path":             layout.Bin + "/kelp-shim-gvisor",
		"sandboxer":                "podsandbox",
		"disable_pause_image_pull": true,
		// gVisor's other annotations would let a pod name files of the node.
		"pod_annotations": []string{config.UserNamespaceAnnotation},
		// The node's devices mean nothing to gVisor's kernel.
		"privileged_without_host_devices": true,
	}
}
