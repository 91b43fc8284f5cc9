package containerd

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/containerd/containerd/v2/pkg/shim"
	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kelp/internal/contract/config"
	"kelp/internal/contract/nodefs"
	"kelp/internal/node/runtime/gvisor"
)

const gvisorShim = nodefs.Bin + "/kelp-shim-gvisor"

// linkGVisorShim puts the shim on PATH under its conventional name. Upstream records
// runtime_path only for the container that started a shim; after a restart it looks
// the others' shim up by name, or else forgets them.
func linkGVisorShim() error {
	const dir = nodefs.Run + "/shims"
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	if err := os.Symlink(gvisorShim, filepath.Join(dir, shim.BinaryName(gvisor.RuntimeType))); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return os.Setenv("PATH", os.Getenv("PATH")+":"+dir)
}

// gvisorHandler has no options: upstream would read them as runc's for a pod
// with hostUsers: false, and fail. The shim makes its own.
func gvisorHandler() table {
	return table{
		"runtime_type":             gvisor.RuntimeType,
		"runtime_path":             gvisorShim,
		"sandboxer":                "podsandbox",
		"disable_pause_image_pull": true,
		// gVisor's other annotations would let a pod name files of the node.
		"pod_annotations":       []string{config.UserNamespaceAnnotation},
		"container_annotations": []string{gvisor.TargetAnnotation},
		// The node's devices mean nothing to gVisor's kernel.
		"privileged_without_host_devices": true,
	}
}

// passTarget tells gVisor's shim which container an ephemeral one is aimed at.
// containerd gives only that container's PID, which is the sandbox's.
func passTarget(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	if create, ok := req.(*cri.CreateContainerRequest); ok {
		c := create.GetConfig()
		if target := c.GetLinux().GetSecurityContext().GetNamespaceOptions().GetTargetId(); target != "" && c.Annotations != nil {
			c.Annotations[gvisor.TargetAnnotation] = target
		}
	}
	return next(ctx, req)
}
