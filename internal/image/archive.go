package image

import (
	"archive/tar"
	"bufio"
	"bytes"
	"compress/bzip2"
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
	"github.com/containerd/containerd/v2/pkg/archive/compression"
	"github.com/containerd/errdefs"
	"github.com/containerd/platforms"
	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/ulikunitz/xz"
)

// maxIndexSize bounds the list of an archive's images, which is read whole.
const maxIndexSize = 4 << 20

// archived is a named image whose content is all in the store.
type archived struct {
	images.Image
	id digest.Digest
}

// readArchive copies an archive's content into the store, and returns its images.
func readArchive(ctx context.Context, cs content.Store, r io.Reader) ([]archived, error) {
	desc, err := ingest(ctx, cs, r)
	switch {
	case errors.Is(err, io.ErrUnexpectedEOF):
		return nil, fmt.Errorf("the archive is truncated, or is no tar file: %w", err)
	case errors.Is(err, tar.ErrHeader):
		return nil, fmt.Errorf("the archive is corrupt, or is no tar file: %w", err)
	case err != nil && strings.Contains(err.Error(), "unrecognized image format"):
		return nil, errors.New("the archive holds no image: it has neither manifest.json nor oci-layout; make one with docker save, podman save or skopeo copy")
	case err != nil:
		return nil, fmt.Errorf("read the archive: %w", err)
	case desc.Size > maxIndexSize:
		return nil, fmt.Errorf("the archive's index has %d bytes; the limit is %d", desc.Size, maxIndexSize)
	}
	var index ocispec.Index
	data, err := content.ReadBlob(ctx, cs, desc)
	if err == nil {
		err = json.Unmarshal(data, &index)
	}
	if err != nil {
		return nil, fmt.Errorf("the archive's index is corrupt: %w", err)
	}
	named, err := namedImages(index)
	if err != nil {
		return nil, err
	}
	var all []archived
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

func ingest(ctx context.Context, cs content.Store, r io.Reader) (ocispec.Descriptor, error) {
	plain, err := decompress(r)
	if err != nil {
		return ocispec.Descriptor{}, err
	}
	defer plain.Close()
	index, err := archive.ImportIndex(ctx, freshWrites{cs}, plain)
	if err == nil {
		// A compressed stream's checksum comes after the end of the tar file.
		_, err = io.Copy(io.Discard, plain)
	}
	return index, err
}

func decompress(r io.Reader) (io.ReadCloser, error) {
	buffered := bufio.NewReaderSize(r, 1<<20)
	magic, err := buffered.Peek(10)
	switch {
	case len(magic) == 0 && errors.Is(err, io.EOF):
		return nil, errors.New("it is empty")
	case bytes.HasPrefix(magic, []byte("\xfd7zXZ\x00")):
		plain, err := xz.NewReader(buffered)
		return io.NopCloser(plain), err
	case bytes.HasPrefix(magic, []byte("BZh")) && bytes.HasSuffix(magic, []byte("1AY&SY")):
		return io.NopCloser(bzip2.NewReader(buffered)), nil
	}
	return compression.DecompressStream(buffered)
}

// freshWrites gives each write a name of its own. Upstream names it after the
// file in the archive, and so would resume what a truncated archive left
// behind with the bytes of another.
type freshWrites struct{ content.Store }

func (s freshWrites) Writer(ctx context.Context, opts ...content.WriterOpt) (content.Writer, error) {
	return s.Store.Writer(ctx, append(slices.Clip(opts), content.WithRef("load-"+rand.Text()))...)
}

// namedImages returns the images of an index, by the names that pods use.
func namedImages(index ocispec.Index) ([]images.Image, error) {
	var named []images.Image
	var nameless []ocispec.Descriptor
	for _, desc := range index.Manifests {
		name := desc.Annotations[images.AnnotationImageName]
		if ref := desc.Annotations[ocispec.AnnotationRefName]; name == "" && strings.ContainsAny(ref, ":/") {
			name = ref // Without either sign it is only a tag.
		}
		if name == "" {
			if _, attestation := desc.Annotations[images.AnnotationManifestSubject]; !attestation {
				nameless = append(nameless, desc)
			}
			continue
		}
		ref, err := reference.ParseDockerRef(name)
		if err != nil {
			return nil, fmt.Errorf("the archive names an image %q: %w", name, err)
		}
		if pinned, ok := ref.(reference.Digested); ok && pinned.Digest() != desc.Digest {
			return nil, fmt.Errorf("the archive names an image %s, but its digest is %s", name, desc.Digest)
		}
		switch i := slices.IndexFunc(named, func(img images.Image) bool { return img.Name == ref.String() }); {
		case i < 0:
			named = append(named, images.Image{Name: ref.String(), Target: desc})
		case desc.Platform != nil && platforms.DefaultStrict().Match(*desc.Platform):
			named[i].Target = desc // One name, once for each platform.
		}
	}
	for _, desc := range nameless {
		if !slices.ContainsFunc(named, func(img images.Image) bool { return img.Target.Digest == desc.Digest }) {
			return nil, fmt.Errorf("image %s has no name in the archive, so no pod could ask for it; save it as NAME:TAG, not by its ID or a tag alone", desc.Digest)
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
