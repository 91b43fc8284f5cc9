package image

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/distribution/reference"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// The kubelet never removes an image that CRI reports as pinned. Each loaded
// image has this label, since no registry could give it back.
const pinnedLabel, pinned = "io.cri-containerd.pinned", "pinned"

// Pinned returns the record of an image with that label, and no other.
func Pinned(img images.Image) images.Image {
	img.Labels = map[string]string{pinnedLabel: pinned}
	return img
}

// IsLoaded tells an image that the user loaded from one that the node pulled or
// made, and from the aliases that CRI adds. Its descriptor comes from an
// archive's index, and so has the image's name, as none from a registry does.
func IsLoaded(img images.Image) bool {
	ref, err := reference.ParseDockerRef(nameInArchive(img.Target))
	return err == nil && ref.String() == img.Name && img.Name != Pause
}

// FindLoaded returns the name of the loaded image that a pod means by ref, or "".
func FindLoaded(ctx context.Context, store images.Store, ref string) (string, error) {
	named, err := reference.ParseDockerRef(ref)
	if err != nil {
		return "", nil
	}
	filter := fmt.Sprintf("name==%q", named)
	if digested, ok := named.(reference.Digested); ok {
		filter = fmt.Sprintf("target.digest==%q", digested.Digest())
	}
	found, err := store.List(ctx, filter)
	if i := slices.IndexFunc(found, IsLoaded); i >= 0 {
		return found[i].Name, nil
	}
	return "", err
}

// nameInArchive returns the name that an archive's index gives an image, or "".
func nameInArchive(desc ocispec.Descriptor) string {
	name := desc.Annotations[images.AnnotationImageName]
	if ref := desc.Annotations[ocispec.AnnotationRefName]; name == "" && strings.ContainsAny(ref, ":/") {
		return ref // Without either sign it is only a tag.
	}
	return name
}

// Loaded returns the node's loaded images, one for each name.
func Loaded(ctx context.Context) ([]images.Image, error) {
	s, err := connect()
	if err != nil {
		return nil, err
	}
	defer s.Close()
	all, err := s.ImageService().List(ctx)
	if err != nil {
		return nil, fmt.Errorf("list images: %w", err)
	}
	return slices.DeleteFunc(all, func(img images.Image) bool { return !IsLoaded(img) }), nil
}
