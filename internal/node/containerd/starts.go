package containerd

import (
	"context"
	"time"

	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// startTime is how long a start may take, unless its caller allows more.
const startTime = 5 * time.Minute

// finishStarts lets the calls that make sandboxes and containers run to their
// end when the kubelet dies. The next kubelet finds the result, and keeps or
// removes it. If a start is cancelled just as gVisor's shim has created the task,
// upstream forgets that task, and the shim, runsc and the root's mount stay for good.
func finishStarts(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	switch req.(type) {
	case *cri.RunPodSandboxRequest, *cri.CreateContainerRequest, *cri.StartContainerRequest:
		callers, _ := ctx.Deadline()
		detached, cancel := context.WithTimeout(context.WithoutCancel(ctx), max(startTime, time.Until(callers)))
		defer cancel()
		return next(detached, req)
	}
	return next(ctx, req)
}
