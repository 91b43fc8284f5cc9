package localregistry

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"kelp/internal/host/imagestore"
)

// Export passes to write the files of a folder with the same images. An empty registry has none.
func (im Images) Export(ctx context.Context, write func(name string, size int64, content io.Reader) error) error {
	all, err := im.read()
	if err != nil || len(all) == 0 {
		return err
	}
	found := map[digest.Digest]bool{}
	for name, manifest := range all {
		if err := im.reach(ctx, manifest, found); err != nil {
			return fmt.Errorf("the registry's image %s is damaged (%w); push it again, or remove it with kelp image rm", name, err)
		}
	}
	for _, d := range slices.Sorted(maps.Keys(found)) {
		size, _ := im.blobs().Has(d)
		if err := imagestore.ExportBlob(ctx, im.blobs(), ocispec.Descriptor{Digest: d, Size: size}, write); err != nil {
			return fmt.Errorf("read the registry: %w", err)
		}
	}
	data, err := encode(all, nil)
	if err != nil {
		return err
	}
	return write(ocispec.ImageIndexFile, int64(len(data)), bytes.NewReader(data))
}
