// Package image puts images into a node's containerd, lists them and removes
// them. It runs inside the node.
package image

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/errdefs"
	"github.com/containerd/platforms"
	"github.com/opencontainers/go-digest"
	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kelp/internal/contract/imagereport"
	"kelp/internal/contract/nodefs"
)

// List returns the node's images, by name. An image that was pulled by its
// digest alone is named so.
func List(ctx context.Context) ([]imagereport.Image, error) {
	s, err := connect()
	if err != nil {
		return nil, err
	}
	defer s.Close()
	all, err := s.ListImages(ctx)
	if err != nil {
		return nil, fmt.Errorf("list images: %w", err)
	}
	// CRI adds each image again under its ID and its digest.
	tagged := map[string]bool{}
	for _, img := range all {
		tagged[digestAlias(img.Metadata())] = true
	}
	list := []imagereport.Image{}
	for _, img := range all {
		if tagged[img.Name()] || isID(img.Name()) {
			continue
		}
		size, err := img.Size(ctx)
		if err != nil {
			return nil, fmt.Errorf("measure %s: %w", img.Name(), err)
		}
		list = append(list, imagereport.Image{Name: img.Name(), Digest: img.Target().Digest.String(), Size: size})
	}
	slices.SortFunc(list, func(a, b imagereport.Image) int { return cmp.Compare(a.Name, b.Name) })
	return list, nil
}

// store is a connection to the node's containerd.
type store struct {
	*client.Client
	cri cri.ImageServiceClient
}

func connect() (*store, error) {
	c, err := client.New(nodefs.ContainerdSocket, client.WithDefaultNamespace("k8s.io"), client.WithDefaultPlatform(platforms.Default()))
	if err != nil {
		return nil, fmt.Errorf("reach containerd: %w", err)
	}
	return &store{c, cri.NewImageServiceClient(c.Conn().(*grpc.ClientConn))}, nil
}

// criID returns the ID under which the kubelet sees name, or "" if it does not.
// Only a verbose answer is sure to have the real ID of a loaded image.
func (s *store) criID(ctx context.Context, name string) (string, error) {
	status, err := s.cri.ImageStatus(ctx, &cri.ImageStatusRequest{Image: &cri.ImageSpec{Image: name}, Verbose: true})
	return status.GetImage().GetId(), err
}

// awaitCRI returns once the kubelet would find the image with this ID under
// name, or none if id is "". CRI learns of it from an event, and sends none of its own.
func (s *store) awaitCRI(ctx context.Context, name string, id digest.Digest) error {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	for pause := time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		if seen, err := s.criID(ctx, name); err != nil || seen == id.String() {
			return err
		}
		// Another load may have given the name to another image meanwhile.
		if img, err := s.GetImage(ctx, name); err == nil {
			if config, err := img.Config(ctx); err != nil || config.Digest != id {
				return err
			}
		} else if id != "" || !errdefs.IsNotFound(err) {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(pause):
		}
	}
}
