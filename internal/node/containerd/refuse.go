package containerd

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kelp/internal/contract/config"
	"kelp/internal/contract/mixed"
	"kelp/internal/contract/plan"
	"kelp/internal/node/runtime/podusers"
	"kelp/internal/node/runtime/sysctl"
)

// refuseUnfitPods gives the cause where a runtime would give an errno, or would
// run the pod without what it asked for.
func refuseUnfitPods(n *plan.Node) grpc.UnaryServerInterceptor {
	return func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		if req, ok := req.(*cri.RunPodSandboxRequest); ok {
			if err := unfit(n, req.GetRuntimeHandler(), req.GetConfig()); err != nil {
				return nil, status.Error(codes.FailedPrecondition, err.Error())
			}
		}
		return next(ctx, req)
	}
}

func unfit(n *plan.Node, handler string, pod *cri.PodSandboxConfig) error {
	if n.SingleID() && podusers.Wanted(pod) {
		return errors.New("hostUsers: false needs subordinate IDs, and this cluster runs on a single ID; kelp doctor says why, and how to get them")
	}
	ns, sysctls := pod.GetLinux().GetSecurityContext().GetNamespaceOptions(), pod.GetLinux().GetSysctls()
	if handler == config.GVisorHandler && slices.Contains([]cri.NamespaceMode{ns.GetNetwork(), ns.GetPid(), ns.GetIpc()}, cri.NamespaceMode_NODE) {
		return errors.New("a gVisor pod has a kernel of its own, so it cannot have hostNetwork, hostPID or hostIPC; remove that, or runtimeClassName")
	}
	if size := os.Getpagesize(); handler == config.GVisorHandler && size != 4096 {
		return fmt.Errorf("gVisor needs memory pages of 4 KiB, and this host's kernel has pages of %d KiB; remove runtimeClassName, or ask the admin for a kernel with 4 KiB pages", size>>10)
	}
	if handler == config.GVisorHandler && !podusers.Wanted(pod) {
		if err := n.Config.GVisor.CheckAnnotation(pod.GetAnnotations()); err != nil {
			return err
		}
	}
	for _, name := range slices.Sorted(maps.Keys(sysctls)) {
		if cause := sysctl.Check(handler, name, sysctls[name]); cause != nil {
			return fmt.Errorf("the sysctl %s cannot be set here: %w. Remove it from the pod, or set sysctls.dropUnsupported in kelp's config", name, cause)
		}
	}
	// The DaemonSets of flanneld and kube-proxy tolerate every taint.
	if n.Role.IsMixed() && ns.GetNetwork() == cri.NamespaceMode_NODE && isNetworkDaemon(pod.GetLabels()) {
		return fmt.Errorf("this rootless node does the work of Flannel and kube-proxy itself; keep the DaemonSet off nodes with the label %s", mixed.Label)
	}
	return nil
}

// isNetworkDaemon goes by the labels that Flannel's manifests and kubeadm give.
func isNetworkDaemon(labels map[string]string) bool {
	return labels["app"] == "flannel" || labels["k8s-app"] == "flannel" || labels["k8s-app"] == "kube-proxy"
}
