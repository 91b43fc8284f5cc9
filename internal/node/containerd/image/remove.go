package image

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/errdefs"
	"github.com/containerd/platforms"
	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// FullNames returns the names under which a node keeps the images that the user may remove.
func FullNames(names []string) (full []string, _ error) {
	for _, name := range names {
		ref, err := reference.ParseDockerRef(name)
		if err != nil {
			return nil, fmt.Errorf("%q is no image's name: %w", name, err)
		} else if ref.String() == Pause {
			return nil, fmt.Errorf("the image %s is kelp's own, and every pod needs it", Pause)
		}
		full = append(full, ref.String())
	}
	return full, nil
}

// Remove takes the names from their images, and returns those that the node
// had. An image goes with its last name, unless a container still uses it.
func Remove(ctx context.Context, names []string, stamp Stamp) (removed []string, err error) {
	if names, err = FullNames(names); err != nil {
		return nil, err
	}
	s, err := connect()
	if err != nil {
		return nil, err
	}
	defer s.Close()
	s.endKilledLoads(ctx)
	for _, name := range names {
		// The catalog comes first: a start would bring back an image that only it has.
		listed, err := NodeCatalog.Remove(name)
		if err != nil {
			return removed, fmt.Errorf("remove %s: %w", name, err)
		}
		stored, err := s.unname(ctx, name)
		if err == nil {
			err = record(name, stamp, true)
		}
		if err != nil {
			return removed, fmt.Errorf("remove %s: %w", name, err)
		}
		if listed || stored {
			removed = append(removed, name)
		}
	}
	return removed, s.removeNameless(ctx)
}

// unname also removes the alias by digest that CRI gave a pulled image, unless
// another tag shares it.
func (s *store) unname(ctx context.Context, name string) (found bool, _ error) {
	all, err := s.ImageService().List(ctx)
	i := slices.IndexFunc(all, func(img images.Image) bool { return img.Name == name })
	if err != nil || i < 0 {
		return false, err
	}
	doomed, alias := []string{name}, digestAlias(all[i])
	if alias != "" && !slices.ContainsFunc(all, func(img images.Image) bool {
		return img.Name != name && digestAlias(img) == alias || img.Name == alias && IsLoaded(img)
	}) {
		doomed = append(doomed, alias)
	}
	for _, name := range doomed {
		if err := s.ImageService().Delete(ctx, name); err != nil && !errdefs.IsNotFound(err) {
			return false, err
		}
	}
	return true, s.awaitCRI(ctx, name, "")
}

// digestAlias returns REPOSITORY@DIGEST for an image that is named by a tag, or else "".
func digestAlias(img images.Image) string {
	i := strings.LastIndexByte(img.Name, ':')
	if i < 0 || strings.Contains(img.Name, "@") || isID(img.Name) {
		return ""
	}
	return img.Name[:i] + "@" + img.Target.Digest.String()
}

func isID(name string) bool { return digest.Digest(name).Validate() == nil }

// Prune removes the pulled images that no container uses, or with all the loaded
// ones too, and returns their names.
func Prune(ctx context.Context, all bool) (removed []string, _ error) {
	s, err := connect()
	if err != nil {
		return nil, err
	}
	defer s.Close()
	s.endKilledLoads(ctx)
	used, err := s.usedIDs(ctx)
	if err != nil {
		return nil, err
	}
	stored, err := s.ImageService().List(ctx)
	if err != nil {
		return nil, fmt.Errorf("list images: %w", err)
	}
	var unused []images.Image
	for _, img := range stored {
		config, err := img.Config(ctx, s.ContentStore(), platforms.Default())
		if err == nil && !isID(img.Name) && img.Name != Pause && !used[config.Digest.String()] && (all || !IsLoaded(img)) {
			unused = append(unused, img)
		}
	}
	for _, img := range unused {
		if _, err := NodeCatalog.Remove(img.Name); err != nil {
			return removed, err
		} else if _, err := s.unname(ctx, img.Name); err != nil {
			return removed, fmt.Errorf("remove %s: %w", img.Name, err)
		}
		// Another node may use it, so it goes from this one alone.
		if IsLoaded(img) {
			if err := record(img.Name, Now(true), true); err != nil {
				return removed, err
			}
		}
		if !slices.ContainsFunc(unused, func(tagged images.Image) bool { return digestAlias(tagged) == img.Name }) {
			removed = append(removed, img.Name)
		}
	}
	return removed, s.removeNameless(ctx)
}

// usedIDs has the images of the node's containers.
func (s *store) usedIDs(ctx context.Context) (map[string]bool, error) {
	containers, err := cri.NewRuntimeServiceClient(s.Conn().(*grpc.ClientConn)).ListContainers(ctx, &cri.ListContainersRequest{})
	if err != nil {
		return nil, fmt.Errorf("list containers: %w", err)
	}
	used := map[string]bool{}
	for _, c := range containers.GetContainers() {
		used[c.GetImageId()] = true
	}
	return used, nil
}

// removeNameless removes the images that have only their ID left, after a
// removal or a load under their name, and that no container uses. It returns
// when their space is free.
func (s *store) removeNameless(ctx context.Context) error {
	all, err := s.ImageService().List(ctx)
	if err != nil {
		return fmt.Errorf("list images: %w", err)
	}
	needed, err := s.usedIDs(ctx)
	if err != nil {
		return err
	}
	for _, img := range all {
		if !isID(img.Name) {
			if config, err := img.Config(ctx, s.ContentStore(), platforms.Default()); err == nil {
				needed[config.Digest.String()] = true
			}
		}
	}
	for _, img := range all {
		if isID(img.Name) && !needed[img.Name] {
			if err := s.ImageService().Delete(ctx, img.Name, images.SynchronousDelete()); err != nil && !errdefs.IsNotFound(err) {
				return fmt.Errorf("remove the image %s: %w", img.Name, err)
			}
		}
	}
	return nil
}
