package image

import (
	"archive/tar"
	"bufio"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/images/archive"
	"github.com/containerd/errdefs"
	"github.com/containerd/platforms"
	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"kelp/internal/sys/decompress"
)

// maxIndexSize bounds the list of an archive's images, which is read whole.
const maxIndexSize = 4 << 20

// archived is a named image whose content is all in the store.
type archived struct {
	images.Image
	id digest.Digest
}

// readArchive copies an archive's content into the store, and returns its images.
// If tag is set, there must be just one, which gets that name.
func readArchive(ctx context.Context, cs content.Store, r io.Reader, tag string) ([]archived, error) {
	manifests, err := ingest(ctx, cs, r)
	if err == nil && tag != "" {
		manifests, err = retag(manifests, tag)
	}
	if err != nil {
		return nil, err
	}
	named, err := namedImages(manifests)
	if err != nil {
		return nil, err
	}
	return checkAll(ctx, cs, named)
}

func checkAll(ctx context.Context, cs content.Store, named []images.Image) (all []archived, _ error) {
	for _, img := range named {
		id, err := check(ctx, cs, img.Target)
		if err == nil {
			err = checkPlainLayers(ctx, cs, img.Target)
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", img.Name, err)
		}
		all = append(all, archived{img, id})
	}
	return all, nil
}

// ingest reads to the end of r, where several archives may follow each other, and
// returns what their indexes list.
func ingest(ctx context.Context, cs content.Store, r io.Reader) (manifests []ocispec.Descriptor, _ error) {
	plain, err := decompress.Reader(r)
	if err != nil {
		return nil, explain(err)
	}
	defer plain.Close()
	for rest, count := bufio.NewReader(plain), 0; ; count++ {
		index, err := ingestOne(ctx, cs, rest)
		if err != nil && count > 0 {
			return nil, fmt.Errorf("more data follows the end of the archive: %w", err)
		} else if err != nil {
			return nil, err
		}
		manifests = append(manifests, index.Manifests...)
		// This also reaches a compressed stream's checksum, which comes last.
		if err := decompress.SkipPadding(rest); errors.Is(err, io.EOF) {
			return manifests, nil
		} else if err != nil {
			return nil, explain(err)
		}
	}
}

func ingestOne(ctx context.Context, cs content.Store, r io.Reader) (index ocispec.Index, _ error) {
	desc, err := archive.ImportIndex(ctx, freshWrites{cs, "load-"}, r)
	if err != nil {
		return index, explain(err)
	} else if desc.Size > maxIndexSize {
		return index, fmt.Errorf("the archive's index has %d bytes; the limit is %d", desc.Size, maxIndexSize)
	}
	data, err := content.ReadBlob(ctx, cs, desc)
	if err == nil {
		err = json.Unmarshal(data, &index)
	}
	if err != nil {
		return index, fmt.Errorf("the archive's index is corrupt: %w", err)
	}
	return index, nil
}

// explain says what a failure to read means for the archive.
func explain(err error) error {
	switch {
	case errors.Is(err, io.ErrUnexpectedEOF):
		return fmt.Errorf("the archive is truncated, or is no tar file: %w", err)
	case errors.Is(err, tar.ErrHeader):
		return fmt.Errorf("the archive is corrupt, or is no tar file: %w", err)
	case strings.Contains(err.Error(), "unrecognized image format"):
		return errors.New("the archive holds no image: it has neither manifest.json nor oci-layout; make one with docker save, podman save or skopeo copy")
	}
	return fmt.Errorf("read the archive: %w", err)
}

// freshWrites gives each write a name of its own. Upstream names it after the
// file in the archive, and so would resume what a truncated archive left
// behind with the bytes of another.
type freshWrites struct {
	content.Store
	prefix string
}

func (s freshWrites) Writer(ctx context.Context, opts ...content.WriterOpt) (content.Writer, error) {
	return s.Store.Writer(ctx, append(slices.Clip(opts), content.WithRef(s.prefix+rand.Text()))...)
}

func isAttestation(desc ocispec.Descriptor) bool {
	_, ok := desc.Annotations[images.AnnotationManifestSubject]
	return ok
}

// retag returns the one image for this machine, under the name tag.
func retag(manifests []ocispec.Descriptor, tag string) ([]ocispec.Descriptor, error) {
	var chosen []ocispec.Descriptor
	for _, desc := range manifests {
		foreign := desc.Platform != nil && !platforms.DefaultStrict().Match(*desc.Platform) && len(manifests) > 1
		if !foreign && !isAttestation(desc) && !slices.ContainsFunc(chosen, func(d ocispec.Descriptor) bool { return d.Digest == desc.Digest }) {
			desc.Annotations = map[string]string{images.AnnotationImageName: tag}
			chosen = append(chosen, desc)
		}
	}
	if len(chosen) != 1 {
		return nil, fmt.Errorf("--tag names one image, and the archive has %d for %s", len(chosen), platforms.DefaultString())
	}
	return chosen, nil
}

// namedImages returns the images of an index, by the names that pods use.
func namedImages(manifests []ocispec.Descriptor) ([]images.Image, error) {
	var named []images.Image
	var nameless []ocispec.Descriptor
	for _, desc := range manifests {
		name := nameInArchive(desc)
		if name == "" {
			if !isAttestation(desc) {
				nameless = append(nameless, desc)
			}
			continue
		}
		ref, err := reference.ParseDockerRef(name)
		if err != nil {
			return nil, fmt.Errorf("the archive names an image %q: %w", name, err)
		}
		if digested, ok := ref.(reference.Digested); ok && digested.Digest() != desc.Digest {
			return nil, fmt.Errorf("the archive names an image %s, but its digest is %s", name, desc.Digest)
		}
		switch i := slices.IndexFunc(named, func(img images.Image) bool { return img.Name == ref.String() }); {
		case i < 0:
			named = append(named, images.Image{Name: ref.String(), Target: desc})
		case desc.Platform == nil || platforms.DefaultStrict().Match(*desc.Platform):
			named[i].Target = desc // A name may come once for each platform, or again in a later archive.
		}
	}
	for _, desc := range nameless {
		if !slices.ContainsFunc(named, func(img images.Image) bool { return img.Target.Digest == desc.Digest }) {
			return nil, fmt.Errorf("image %s has no name in the archive, so no pod could ask for it; give it one with --tag NAME:TAG", desc.Digest)
		}
	}
	if len(named) == 0 {
		return nil, errors.New("the archive holds no image")
	}
	return named, nil
}

// check makes sure that the store has the whole image for this machine, ties
// its parts together for the garbage collector, and returns its ID. A blob is
// stored under the digest of what was read, so a corrupt one shows as missing.
func check(ctx context.Context, cs content.Store, target ocispec.Descriptor) (digest.Digest, error) {
	var id digest.Digest
	present := images.HandlerFunc(func(ctx context.Context, desc ocispec.Descriptor) ([]ocispec.Descriptor, error) {
		if err := desc.Digest.Validate(); err != nil {
			return nil, fmt.Errorf("the archive is corrupt: digest %q: %w", desc.Digest, err)
		}
		if _, err := cs.Info(ctx, desc.Digest); errdefs.IsNotFound(err) {
			return nil, fmt.Errorf("the archive is corrupt or incomplete: it lacks blob %s", desc.Digest)
		} else if err != nil {
			return nil, err
		}
		if images.IsConfigType(desc.MediaType) {
			id = desc.Digest
			p, err := images.ConfigPlatform(ctx, cs, desc)
			if err == nil && p.Architecture != "" && !platforms.Default().Match(p) {
				err = fmt.Errorf("the image is for %s, and this node is %s", platforms.Format(p), platforms.DefaultString())
			}
			return nil, err
		}
		return images.Children(ctx, cs, desc)
	})
	here := platforms.Default()
	err := images.Walk(ctx, images.LimitManifests(images.FilterPlatforms(images.SetChildrenLabels(cs, present), here), here, 1), target)
	if errdefs.IsNotFound(err) || (err == nil && id == "") {
		return "", fmt.Errorf("the archive has no image for %s", platforms.DefaultString())
	}
	return id, err
}

// checkPlainLayers compares uncompressed layers with the image's config. A
// docker-archive has no other digests, and unpacking skips, unchecked, a layer
// that the node already has.
func checkPlainLayers(ctx context.Context, cs content.Store, target ocispec.Descriptor) error {
	manifest, err := images.Manifest(ctx, cs, target, platforms.Default())
	if err != nil {
		return err
	}
	diffIDs, err := images.RootFS(ctx, cs, manifest.Config)
	if err != nil {
		return err
	}
	for i, layer := range manifest.Layers {
		plain := layer.MediaType == images.MediaTypeDockerSchema2Layer || layer.MediaType == ocispec.MediaTypeImageLayer
		if plain && i < len(diffIDs) && layer.Digest != diffIDs[i] {
			return fmt.Errorf("the archive is corrupt: layer %d has digest %s, not %s", i+1, layer.Digest, diffIDs[i])
		}
	}
	return nil
}
