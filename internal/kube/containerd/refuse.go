package containerd

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kelp/internal/config"
	"kelp/internal/runtime/sysctl"
)

// refuseUnfitPods is a gRPC interceptor. It gives the cause where a runtime
// would give an errno, or would run the pod without what it asked for.
func refuseUnfitPods(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	if req, ok := req.(*cri.RunPodSandboxRequest); ok {
		if err := unfit(req.GetRuntimeHandler(), req.GetConfig().GetLinux()); err != nil {
			return nil, status.Error(codes.FailedPrecondition, err.Error())
		}
	}
	return next(ctx, req)
}

func unfit(handler string, pod *cri.LinuxPodSandboxConfig) error {
	ns := pod.GetSecurityContext().GetNamespaceOptions()
	if handler == config.GVisorHandler && slices.Contains([]cri.NamespaceMode{ns.GetNetwork(), ns.GetPid(), ns.GetIpc()}, cri.NamespaceMode_NODE) {
		return errors.New("a gVisor pod has a kernel of its own, so it cannot have hostNetwork, hostPID or hostIPC; remove that, or runtimeClassName")
	}
	for _, name := range slices.Sorted(maps.Keys(pod.GetSysctls())) {
		if cause := sysctl.Check(handler, name, pod.GetSysctls()[name]); cause != nil {
			return fmt.Errorf("the sysctl %s cannot be set here: %w. Remove it from the pod, or set sysctls.dropUnsupported in kelp's config", name, cause)
		}
	}
	return nil
}
