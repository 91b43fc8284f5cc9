package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/leases"
	"github.com/containerd/containerd/v2/core/remotes"
	"github.com/containerd/errdefs"
	"github.com/containerd/platforms"
	"github.com/opencontainers/image-spec/identity"

	"kelp/internal/contract/imagereport"
	"kelp/internal/contract/plan"
	"kelp/internal/node/containerd/layer"
)

// loaderLabel has, on a load's lease, the ID of the process that loads.
const loaderLabel = "kelp/loader"

// usualGrowth is how many times its size a compressed layer seldom exceeds.
const usualGrowth = 8

// Load reads a docker-archive or an OCI archive, compressed or not, and returns
// the names of its images, which pods can use from then on, and after a power
// cut. No name changes until every image of the archive has been checked and
// unpacked. If tag is set, the archive's one image gets that name instead of its own.
func Load(ctx context.Context, n *plan.Node, r io.Reader, tag string, stamp Stamp) (imagereport.Loaded, error) {
	return load(ctx, n, stamp, func(ctx context.Context, cs content.Store) ([]archived, error) { return readArchive(ctx, cs, r, tag) })
}

// Adopt is Load for images whose parts fetch reads. It fetches only those that the node lacks.
func Adopt(ctx context.Context, n *plan.Node, wanted []images.Image, fetch remotes.FetcherFunc, stamp Stamp) (imagereport.Loaded, error) {
	return load(ctx, n, stamp, func(ctx context.Context, cs content.Store) ([]archived, error) {
		here := platforms.Default()
		parts := images.LimitManifests(images.FilterPlatforms(images.ChildrenHandler(cs), here), here, 1)
		var named []images.Image
		for _, img := range wanted {
			if err := images.Walk(ctx, images.Handlers(remotes.FetchHandler(cs, fetch), parts), img.Target); err != nil {
				return nil, fmt.Errorf("%s: %w", img.Name, err)
			}
			img.Target.Annotations = map[string]string{images.AnnotationImageName: img.Name}
			named = append(named, images.Image{Name: img.Name, Target: img.Target})
		}
		return checkAll(ctx, cs, named)
	})
}

// A source puts images' content into a store.
type source func(context.Context, content.Store) ([]archived, error)

func load(ctx context.Context, n *plan.Node, stamp Stamp, read source) (loaded imagereport.Loaded, _ error) {
	s, err := connect()
	if err != nil {
		return loaded, err
	}
	defer s.Close()
	s.endKilledLoads(ctx)
	space, err := newRoom(n, func() { _ = s.removeNameless(ctx) }) // Or else the load is refused.
	if err != nil {
		return loaded, err
	}
	err = s.withLease(ctx, func(ctx context.Context) error {
		found, err := s.unpackWithin(ctx, space, n.Snapshotter, read)
		if err != nil {
			return err
		}
		for _, img := range found {
			if err = s.name(ctx, img); err == nil {
				err = errors.Join(NodeCatalog.add(img.Image), record(img.Name, stamp, false))
			}
			if err != nil {
				return fmt.Errorf("add %s: %w", img.Name, err)
			}
			loaded.Images = append(loaded.Images, img.Name)
			if changes := s.changes(ctx, img.Image); changes != "" {
				loaded.Caveats = append(loaded.Caveats, "in "+img.Name+", "+changes)
			}
		}
		return nil
	})
	return loaded, err
}

// changes says how the unpacked image differs from its archive.
func (s *store) changes(ctx context.Context, img images.Image) string {
	manifest, _ := images.Manifest(ctx, s.ContentStore(), img.Target, platforms.Default()) // It was just read.
	var all []string
	for _, blob := range manifest.Layers {
		if info, _ := s.ContentStore().Info(ctx, blob.Digest); info.Labels[layer.ChangesLabel] != "" {
			all = append(all, info.Labels[layer.ChangesLabel])
		}
	}
	return strings.Join(all, "; ")
}

// withLease keeps what load stores until it returns. If it fails, all of that
// has been removed by then.
func (s *store) withLease(ctx context.Context, load func(context.Context) error) error {
	lease, err := s.LeasesService().Create(ctx, leases.WithRandomID(),
		leases.WithLabel(loaderLabel, strconv.Itoa(os.Getpid())), leases.WithExpiration(6*time.Hour))
	if err != nil {
		return fmt.Errorf("reach containerd: %w", err)
	}
	var opts []leases.DeleteOpt
	if err = load(leases.WithLease(ctx, lease.ID)); err != nil {
		opts = append(opts, leases.SynchronousDelete)
	}
	_ = s.LeasesService().Delete(context.WithoutCancel(ctx), lease, opts...) // It expires.
	return err
}

// endKilledLoads frees what loads left that the user interrupted, as far as it can.
func (s *store) endKilledLoads(ctx context.Context) {
	all, _ := s.LeasesService().List(ctx)
	for _, lease := range all {
		if pid, err := strconv.Atoi(lease.Labels[loaderLabel]); err == nil && errors.Is(syscall.Kill(pid, 0), syscall.ESRCH) {
			_ = s.LeasesService().Delete(ctx, lease, leases.SynchronousDelete)
		}
	}
}

// unpackWithin stores and unpacks a source's images, if they fit.
func (s *store) unpackWithin(ctx context.Context, space room, snapshotter string, read source) (found []archived, err error) {
	if err := space.need(1); err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	go space.watch(ctx, stop)
	defer func() {
		if refusal, ok := errors.AsType[noRoom](errors.Join(err, context.Cause(ctx))); ok && err != nil {
			err = refusal
		}
	}()
	if found, err = read(ctx, fitted{s.ContentStore(), space}); err != nil {
		return nil, err
	}
	for _, img := range found {
		if img.Name == Pause {
			return nil, fmt.Errorf("the name %s is kelp's own; give the image another", Pause)
		}
		size, err := s.leastUnpacked(ctx, img.Image, snapshotter)
		if err == nil {
			_ = space.need(usualGrowth * size) // It only reclaims, while nothing is being written.
			err = space.need(size)
		}
		if err == nil {
			err = s.unpack(ctx, img.Image, snapshotter)
		}
		if err != nil && corruption.MatchString(err.Error()) {
			return nil, fmt.Errorf("unpack %s (is the archive corrupt?): %w", img.Name, err)
		} else if err != nil {
			return nil, fmt.Errorf("unpack %s: %w", img.Name, err)
		}
	}
	return found, nil
}

// corruption matches what containerd says of a layer that is not what it should
// be. Only an error's text comes through its API.
var corruption = regexp.MustCompile(`wrong diff id|unexpected EOF|archive/tar:|gzip:|flate:|zstd|CRC check failed|magic number mismatch`)

// leastUnpacked is what the layers that the node lacks will take at least.
func (s *store) leastUnpacked(ctx context.Context, img images.Image, snapshotter string) (total int64, _ error) {
	cs := s.ContentStore()
	manifest, err := images.Manifest(ctx, cs, img.Target, platforms.Default())
	if err != nil {
		return 0, err
	}
	diffIDs, err := images.RootFS(ctx, cs, manifest.Config)
	if err != nil || len(diffIDs) != len(manifest.Layers) {
		return 0, err
	}
	var below int64
	for i, chainID := range identity.ChainIDs(diffIDs) {
		size := manifest.Layers[i].Size
		if usage, err := s.SnapshotService(snapshotter).Usage(ctx, chainID.String()); err == nil {
			size = usage.Size
		} else {
			size += below
			total += size
		}
		// Without overlays, each layer is a copy of all below it.
		if snapshotter == "native" {
			below = size
		}
	}
	return total, nil
}

func (s *store) unpack(ctx context.Context, img images.Image, snapshotter string) error {
	err := client.NewImage(s.Client, img).Unpack(ctx, snapshotter)
	if errdefs.IsNotFound(err) {
		// A layer that the node had has just been removed, as unused or as damaged.
		err = client.NewImage(s.Client, img).Unpack(ctx, snapshotter)
	}
	return err
}

// name points a name at an image, and returns once the kubelet would find it.
// The image that had the name stays, under its ID, for the pods that run it.
func (s *store) name(ctx context.Context, img archived) error {
	_, err := s.ImageService().Create(ctx, Pinned(img.Image))
	if errdefs.IsAlreadyExists(err) {
		// With its own label gone, CRI records the new image under its ID too.
		_, err = s.ImageService().Update(ctx, Pinned(img.Image), "target", "labels")
	}
	if err != nil {
		return err
	}
	return s.awaitCRI(ctx, img.Name, img.id)
}
