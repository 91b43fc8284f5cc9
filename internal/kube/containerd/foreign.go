package containerd

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kelp/internal/foreign"
	"kelp/internal/plan"
)

// refuseNetworkDaemons keeps another cluster's flanneld and kube-proxy from
// undoing the work of the node's own. Their DaemonSets tolerate every taint.
func refuseNetworkDaemons(n *plan.Node) grpc.UnaryServerInterceptor {
	return func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		if req, ok := req.(*cri.RunPodSandboxRequest); ok && n.Foreign != nil && isNetworkDaemon(req.GetConfig()) {
			return nil, status.Errorf(codes.FailedPrecondition,
				"this rootless node does the work of Flannel and kube-proxy itself; keep the DaemonSet off nodes with the label %s", foreign.Label)
		}
		return next(ctx, req)
	}
}

// isNetworkDaemon goes by the labels that Flannel's manifests and kubeadm give.
func isNetworkDaemon(pod *cri.PodSandboxConfig) bool {
	labels := pod.GetLabels()
	return pod.GetLinux().GetSecurityContext().GetNamespaceOptions().GetNetwork() == cri.NamespaceMode_NODE &&
		(labels["app"] == "flannel" || labels["k8s-app"] == "flannel" || labels["k8s-app"] == "kube-proxy")
}
