package containerd

import (
	"context"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// keepReadOnly mounts a volume read-only if its source is. runc would try to
// make it writable, and fail the container, since the flag is locked.
func keepReadOnly(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	if create, ok := req.(*cri.CreateContainerRequest); ok {
		for _, m := range create.GetConfig().GetMounts() {
			var fs unix.Statfs_t
			if !m.Readonly && unix.Statfs(m.HostPath, &fs) == nil && fs.Flags&unix.ST_RDONLY != 0 {
				m.Readonly = true
			}
		}
	}
	return next(ctx, req)
}
