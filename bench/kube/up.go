package kube

import (
	"context"

	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"kelp/test/images"
	"kelp/test/testhost"
)

// Up has the user run a script that starts a cluster, and loads the toolbox into that as image.
func Up(ctx context.Context, user *testhost.User, script, image string) (*typedcorev1.CoreV1Client, error) {
	archive, err := images.Toolbox.Archive(ctx, images.DockerArchive, image)
	if err != nil {
		return nil, err
	} else if err := user.CopyFile(archive, "image.tar"); err != nil {
		return nil, err
	}
	kubeconfig, err := user.Run(ctx, "sh", "-ec", "{ "+script+"; kelp image load image.tar; } >&2; kelp kubeconfig")
	if err != nil {
		return nil, err
	}
	return Connect(user, kubeconfig)
}
