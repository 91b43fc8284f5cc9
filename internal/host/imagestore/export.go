package imagestore

import (
	"context"
	"fmt"
	"io"
	"path"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"oras.land/oras-go/v2/content"
)

// ExportBlob passes one blob to write, under its name in an OCI layout. It fails if
// the blob is damaged.
func ExportBlob(ctx context.Context, from content.Fetcher, blob ocispec.Descriptor, write func(name string, size int64, content io.Reader) error) error {
	f, err := from.Fetch(ctx, blob)
	if err != nil {
		return err
	}
	defer f.Close()
	verified := content.NewVerifyReader(f, blob)
	if err = write(path.Join(ocispec.ImageBlobsDir, blob.Digest.Algorithm().String(), blob.Digest.Encoded()), blob.Size, verified); err == nil {
		err = verified.Verify()
	}
	if err != nil {
		return fmt.Errorf("the blob %s: %w", blob.Digest, err)
	}
	return nil
}
