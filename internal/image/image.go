// Package image puts images into a node's containerd and lists them. It runs
// inside the node.
package image

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/platforms"
	"github.com/opencontainers/go-digest"
	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kelp/internal/layout"
)

// Image is one name of an image in the node.
type Image struct {
	Name string `json:"name"`
	// Digest is that of the manifest or index, as a registry would give it.
	Digest string `json:"digest"`
	// Size is the bytes of the layers and config, as they were received.
	Size int64 `json:"size"`
}

// List returns the node's images, by name. An image that was pulled by its
// digest alone is named so.
func List(ctx context.Context) ([]Image, error) {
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
		if i := strings.LastIndexByte(img.Name(), ':'); i > 0 && !strings.Contains(img.Name(), "@") {
			tagged[img.Name()[:i]+"@"+img.Target().Digest.String()] = true
		}
	}
	list := []Image{}
	for _, img := range all {
		if tagged[img.Name()] || digest.Digest(img.Name()).Validate() == nil {
			continue
		}
		size, err := img.Size(ctx)
		if err != nil {
			return nil, fmt.Errorf("measure %s: %w", img.Name(), err)
		}
		list = append(list, Image{Name: img.Name(), Digest: img.Target().Digest.String(), Size: size})
	}
	slices.SortFunc(list, func(a, b Image) int { return cmp.Compare(a.Name, b.Name) })
	return list, nil
}

// store is a connection to the node's containerd.
type store struct {
	*client.Client
	cri cri.ImageServiceClient
}

func connect() (*store, error) {
	c, err := client.New(layout.ContainerdSocket, client.WithDefaultNamespace("k8s.io"), client.WithDefaultPlatform(platforms.Default()))
	if err != nil {
		return nil, fmt.Errorf("reach containerd: %w", err)
	}
	return &store{c, cri.NewImageServiceClient(c.Conn().(*grpc.ClientConn))}, nil
}

// criID returns the ID under which the kubelet sees name, or "" if it does not.
func (s *store) criID(ctx context.Context, name string) (string, error) {
	status, err := s.cri.ImageStatus(ctx, &cri.ImageStatusRequest{Image: &cri.ImageSpec{Image: name}})
	return status.GetImage().GetId(), err
}

// awaitCRI returns once the kubelet would find the image with this ID under
// name. CRI learns of it from an event, and sends none of its own.
func (s *store) awaitCRI(ctx context.Context, name string, id digest.Digest) error {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	for pause := time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		if seen, err := s.criID(ctx, name); err != nil || seen == id.String() {
			return err
		}
		// Another load may have given the name to another image meanwhile.
		img, err := s.GetImage(ctx, name)
		if err != nil {
			return err
		}
		if config, err := img.Config(ctx); err != nil || config.Digest != id {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(pause):
		}
	}
}
