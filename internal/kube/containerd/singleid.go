package containerd

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kelp/internal/plan"
)

// refuseWithSingleID turns away the pods that need IDs of their own, on a node
// that has only the user's.
func refuseWithSingleID(n *plan.Node) grpc.UnaryServerInterceptor {
	return func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		if pod, ok := req.(*cri.RunPodSandboxRequest); ok && n.SingleID() {
			if wish := needsIDs(pod); wish != "" {
				return nil, status.Error(codes.FailedPrecondition, wish+" needs subordinate IDs, and this cluster runs on a single ID; kelp doctor says why, and how to get them")
			}
		}
		return next(ctx, req)
	}
}

func needsIDs(pod *cri.RunPodSandboxRequest) string {
	if userns := pod.GetConfig().GetLinux().GetSecurityContext().GetNamespaceOptions().GetUsernsOptions(); userns != nil && userns.Mode == cri.NamespaceMode_POD {
		return "hostUsers: false"
	}
	return ""
}
