// Package layer unpacks an image's layers on a rootless node. containerd's own
// applier gives up on a whole image at the first entry that only the host's root
// could make. This one makes the nearest thing that it can, and notes the difference.
package layer

import (
	"context"
	"fmt"
	"io"
	"math"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/diff"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/pkg/archive"
	"github.com/containerd/containerd/v2/pkg/archive/compression"
	"github.com/containerd/log"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// ChangesLabel says, on a layer's blob, how the unpacked layer differs from it.
const ChangesLabel = "kelp/changes"

// Applier unpacks the layers of a content store.
type Applier struct {
	Content content.Store
	// AnyOwner is set in a process that can give a file any owner, whatever IDs the node has.
	AnyOwner bool
}

// Apply unpacks a layer onto mounts, and describes its uncompressed content.
func (a Applier) Apply(ctx context.Context, desc ocispec.Descriptor, mounts []mount.Mount, opts ...diff.ApplyOpt) (unpacked ocispec.Descriptor, _ error) {
	config := diff.ApplyConfig{Progress: func(int64) {}}
	for _, opt := range opts {
		if err := opt(ctx, desc, &config); err != nil {
			return unpacked, err
		}
	}
	if _, err := images.DiffCompression(ctx, desc.MediaType); err != nil {
		return unpacked, err
	}
	blob, err := a.Content.ReaderAt(ctx, desc)
	if err != nil {
		return unpacked, fmt.Errorf("open the layer: %w", err)
	}
	defer blob.Close()
	// As Docker does, go by the content: some builders give the wrong media type.
	plain, err := compression.DecompressStream(io.TeeReader(content.NewReader(blob), &counter{report: config.Progress}))
	if err != nil {
		return unpacked, err
	}
	defer plain.Close()
	sum, size := digest.Canonical.Digester(), &counter{}
	stream := io.TeeReader(plain, io.MultiWriter(sum.Hash(), size))

	var changes string
	if err := mount.WithTempMount(ctx, mounts, func(root string) (err error) {
		changes, err = a.unpack(ctx, root, stream)
		return err
	}); err != nil {
		return unpacked, err
	}
	// The digest covers the padding after the last entry too.
	if _, err := io.Copy(io.Discard, stream); err != nil {
		return unpacked, err
	}
	if changes != "" {
		log.G(ctx).Warnf("the layer %s is not quite as in its image: %s", desc.Digest, changes)
		if _, err := a.Content.Update(ctx, content.Info{Digest: desc.Digest, Labels: map[string]string{ChangesLabel: changes}}, "labels."+ChangesLabel); err != nil {
			return unpacked, err
		}
	}
	return ocispec.Descriptor{MediaType: ocispec.MediaTypeImageLayer, Digest: sum.Digest(), Size: size.total}, nil
}

// unpack applies a tar stream to the folder root, and says what it had to change.
func (a Applier) unpack(ctx context.Context, root string, stream io.Reader) (changes string, _ error) {
	f, err := newFitter(root)
	if err != nil {
		return "", err
	}
	if a.AnyOwner {
		f.uids, f.gids = math.MaxUint32, math.MaxUint32
	}
	if _, err := archive.Apply(ctx, root, stream, archive.WithFilter(f.fit)); err != nil {
		return "", err
	}
	f.setAttributes()
	return f.String(), nil
}

// counter counts the bytes that are written to it.
type counter struct {
	total  int64
	report func(total int64)
}

func (c *counter) Write(p []byte) (int, error) {
	if c.total += int64(len(p)); c.report != nil {
		c.report(c.total)
	}
	return len(p), nil
}
