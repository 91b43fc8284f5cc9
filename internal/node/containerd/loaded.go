package containerd

import (
	"context"
	"os"

	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kelp/internal/node/containerd/image"
	"kelp/internal/node/containerd/store"
)

// preferLoaded gives a pod the loaded image that it names, by tag or by digest,
// whatever its pull policy. A registry may have a stranger's image under that name.
func preferLoaded(images *store.Store) grpc.UnaryServerInterceptor {
	return func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		var wanted *cri.ImageSpec
		switch req := req.(type) {
		case *cri.PullImageRequest:
			wanted = req.GetImage()
		case *cri.ImageStatusRequest:
			wanted = req.GetImage()
		}
		if wanted == nil {
			return next(ctx, req)
		}
		status, isStatus := req.(*cri.ImageStatusRequest)
		// The load itself asks verbosely.
		if !status.GetVerbose() {
			if err := image.Await(ctx, wanted.Image); err != nil {
				return nil, err
			}
		}
		name, err := images.FindLoaded(ctx, wanted.Image)
		if err != nil {
			return nil, err
		} else if name == "" {
			return next(ctx, req)
		}
		if !isStatus {
			return &cri.PullImageResponse{ImageRef: name}, nil
		}
		wanted.Image = name
		answer, err := next(ctx, req)
		// The kubelet, which never asks verbosely, guards an ID that it has pulled under any
		// name. It passes the ID back only to CRI, which takes a name just as well.
		if found, ok := answer.(*cri.ImageStatusResponse); ok && found.GetImage() != nil && !status.Verbose {
			if _, err := os.Stat(image.PullRecord(found.Image.Id)); err == nil {
				found.Image.Id = name
			}
		}
		return answer, err
	}
}
