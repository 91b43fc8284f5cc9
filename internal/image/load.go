package image

import (
	"context"
	"fmt"
	"io"
	"time"

	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/leases"
	"github.com/containerd/errdefs"

	"kelp/internal/image/report"
	"kelp/internal/plan"
)

// Load reads a docker-archive or an OCI archive, compressed or not, and returns
// the names of its images, which pods can use from then on. No name changes
// until every image of the archive has been checked and unpacked.
func Load(ctx context.Context, n *plan.Node, r io.Reader) (report.Loaded, error) {
	s, err := connect()
	if err != nil {
		return report.Loaded{}, err
	}
	defer s.Close()
	return s.load(ctx, n, r, false)
}

func (s *store) load(ctx context.Context, n *plan.Node, r io.Reader, pause bool) (loaded report.Loaded, err error) {
	// The lease expires so that a load that was killed leaves nothing for good.
	lease, err := s.LeasesService().Create(ctx, leases.WithRandomID(), leases.WithExpiration(6*time.Hour))
	if err != nil {
		return loaded, fmt.Errorf("reach containerd: %w", err)
	}
	defer func() {
		var opts []leases.DeleteOpt
		if err != nil {
			opts = append(opts, leases.SynchronousDelete)
		}
		_ = s.LeasesService().Delete(context.WithoutCancel(ctx), lease, opts...)
	}()
	ctx = leases.WithLease(ctx, lease.ID)

	found, err := readArchive(ctx, s.ContentStore(), r)
	if err != nil {
		return loaded, err
	}
	for _, img := range found {
		if img.Name == Pause && !pause {
			return loaded, fmt.Errorf("the name %s is kelp's own; give the image another", Pause)
		}
		if err := client.NewImage(s.Client, img.Image).Unpack(ctx, n.Snapshotter); err != nil {
			return loaded, fmt.Errorf("unpack %s (is the archive corrupt?): %w", img.Name, err)
		}
	}
	for _, img := range found {
		if err = s.name(ctx, img.Image); err == nil {
			err = s.awaitCRI(ctx, img.Name, img.id)
		}
		if err != nil {
			return loaded, fmt.Errorf("add %s: %w", img.Name, err)
		}
		loaded.Images = append(loaded.Images, img.Name)
		if caveat := pullCaveat(n, img); caveat != "" {
			loaded.Caveats = append(loaded.Caveats, caveat)
		}
	}
	return loaded, nil
}

// name points a name at an image. The image that had the name stays, under its
// ID, for the pods that run it.
func (s *store) name(ctx context.Context, img images.Image) error {
	_, err := s.ImageService().Create(ctx, img)
	if errdefs.IsAlreadyExists(err) {
		// With the labels gone, CRI records the new image under its ID too.
		_, err = s.ImageService().Update(ctx, img, "target", "labels")
	}
	return err
}
