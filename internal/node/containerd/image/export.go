package image

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/images/archive"
	"github.com/containerd/errdefs"
	"github.com/containerd/platforms"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// FileWriter takes a file of size bytes.
type FileWriter func(name string, size int64, content io.Reader) error

// Export writes the files of an OCI layout from which Load would bring back these
// loaded images, with the same digests. Upstream's exporter either wants every
// platform of an image, or leaves a damaged one out with no error.
func Export(ctx context.Context, loaded []images.Image, write FileWriter) error {
	s, err := connect()
	if err != nil {
		return err
	}
	defer s.Close()
	cs, written := s.ContentStore(), map[digest.Digest]bool{}
	export := func(part ocispec.Descriptor) error {
		if written[part.Digest] {
			return nil
		}
		written[part.Digest] = true
		return exportBlob(ctx, cs, part, write)
	}
	index := ocispec.Index{Versioned: specs.Versioned{SchemaVersion: 2}, MediaType: ocispec.MediaTypeImageIndex}
	for _, img := range loaded {
		if err := WalkParts(ctx, cs, img.Target, export); err != nil {
			return fmt.Errorf("%s: %w", img.Name, err)
		}
		index.Manifests = append(index.Manifests, img.Target)
	}
	writeJSON := func(name string, value any) error {
		text, err := json.Marshal(value)
		if err != nil {
			return err
		}
		return write(name, int64(len(text)), bytes.NewReader(text))
	}
	return errors.Join(writeJSON(ocispec.ImageLayoutFile, ocispec.ImageLayout{Version: ocispec.ImageLayoutVersion}), writeJSON(ocispec.ImageIndexFile, index))
}

func exportBlob(ctx context.Context, cs content.Store, desc ocispec.Descriptor, write FileWriter) error {
	blob, err := cs.ReaderAt(ctx, desc)
	if err != nil {
		return err
	}
	defer blob.Close()
	verifier := desc.Digest.Verifier()
	name := path.Join(ocispec.ImageBlobsDir, desc.Digest.Algorithm().String(), desc.Digest.Encoded())
	if err := write(name, blob.Size(), io.TeeReader(content.NewReader(blob), verifier)); err != nil {
		return err
	}
	if !verifier.Verified() {
		return fmt.Errorf("its blob %s is damaged", desc.Digest)
	}
	return nil
}

// Save writes the named images, for this machine's platform, as a tar file that is both
// an OCI archive and a docker-archive.
func Save(ctx context.Context, names []string, w io.Writer) error {
	names, err := FullNames(names)
	if err != nil {
		return err
	}
	s, err := connect()
	if err != nil {
		return err
	}
	defer s.Close()
	var options []archive.ExportOpt
	for _, name := range names {
		img, err := s.ImageService().Get(ctx, name)
		if errdefs.IsNotFound(err) {
			return fmt.Errorf("this node has no image %s; kelp image list shows the names, and kelp image pull gets one", name)
		} else if err != nil {
			return err
		}
		var manifest ocispec.Descriptor
		if err := WalkParts(ctx, s.ContentStore(), img.Target, func(part ocispec.Descriptor) error {
			if images.IsManifestType(part.MediaType) {
				manifest = ocispec.Descriptor{MediaType: part.MediaType, Digest: part.Digest, Size: part.Size}
			}
			_, err := s.ContentStore().Info(ctx, part.Digest)
			return err
		}); err != nil {
			return fmt.Errorf("%s is not whole on this node: %w", name, err)
		}
		options = append(options, archive.WithManifest(manifest, name))
	}
	return archive.Export(ctx, s.ContentStore(), w, options...)
}

// WalkParts visits the parts of an image that are for this machine, each before it is read.
func WalkParts(ctx context.Context, from content.Provider, target ocispec.Descriptor, visit func(ocispec.Descriptor) error) error {
	here := platforms.Default()
	return images.Walk(ctx, images.LimitManifests(images.FilterPlatforms(func(ctx context.Context, part ocispec.Descriptor) ([]ocispec.Descriptor, error) {
		if err := visit(part); err != nil {
			return nil, err
		}
		return images.Children(ctx, from, part)
	}, here), here, 1), target)
}

// CopyPart writes one part of a loaded image that the whole cluster may have.
func CopyPart(ctx context.Context, name string, d digest.Digest, w io.Writer) error {
	s, err := connect()
	if err != nil {
		return err
	}
	defer s.Close()
	img, err := s.ImageService().Get(ctx, name)
	if err != nil || !IsLoaded(img) || lastChange(name).Local {
		return fmt.Errorf("the cluster has no loaded image %s", name)
	}
	var found ocispec.Descriptor
	if err := WalkParts(ctx, s.ContentStore(), img.Target, func(part ocispec.Descriptor) error {
		if part.Digest == d {
			found = part
		}
		return nil
	}); err != nil || found.Digest == "" {
		return cmp.Or(err, fmt.Errorf("%s has no part %s", name, d))
	}
	return exportBlob(ctx, s.ContentStore(), found, func(_ string, _ int64, blob io.Reader) error {
		_, err := io.Copy(w, blob)
		return err
	})
}
