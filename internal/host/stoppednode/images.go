package stoppednode

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"runtime"
	"slices"

	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"oras.land/oras-go/v2/content"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/snapshot"
	"kelp/internal/contract/snapshotpack"
	"kelp/internal/host/imagestore"
	"kelp/internal/host/state"
	"kelp/internal/sys/untrusted"
)

// loaded reads the node's catalog of loaded images.
func loaded(data *os.Root) (map[string]ocispec.Descriptor, error) {
	all := map[string]ocispec.Descriptor{}
	return all, eachRecord(data, nodefs.ImageCatalog, func(entry struct {
		Name   string
		Target ocispec.Descriptor
	}) {
		all[entry.Name] = entry.Target
	})
}

// digests has the digest of each of a node's loaded images, by its name.
func digests(c state.Cluster) (map[string]string, error) {
	data, err := os.OpenRoot(c.Node().Data())
	if err != nil {
		return nil, err
	}
	defer data.Close()
	all, err := loaded(data)
	byName := map[string]string{}
	for name, target := range all {
		byName[name] = target.Digest.String()
	}
	return byName, err
}

// nodeBlobs has those that the first release kept in the node.
const nodeBlobs = nodefs.ContainerdRoot + "/io.containerd.content.v1.content/blobs"

// packImages leaves out a damaged image, with a warning: the node has lost that already.
func packImages(ctx context.Context, p *snapshotpack.Packer, data *os.Root, r request) error {
	all, err := loaded(data)
	if err != nil {
		return err
	}
	blobs := content.FetcherFunc(func(ctx context.Context, blob ocispec.Descriptor) (io.ReadCloser, error) {
		f, err := r.Folder.Blobs().Fetch(ctx, blob)
		if errors.Is(err, fs.ErrNotExist) && blob.Digest.Validate() == nil {
			return untrusted.Open(data, path.Join(snapshot.InData(nodeBlobs), blob.Digest.Algorithm().String(), blob.Digest.Encoded()))
		}
		return f, err
	})
	index := ocispec.Index{Versioned: specs.Versioned{SchemaVersion: 2}, MediaType: ocispec.MediaTypeImageIndex}
	written := map[digest.Digest]bool{}
	for _, name := range slices.Sorted(maps.Keys(all)) {
		if r.Saved[name] == all[name].Digest.String() {
			continue
		}
		parts, err := partsOf(ctx, blobs, all[name], 0)
		if err != nil {
			p.Report.Warnings = append(p.Report.Warnings, fmt.Sprintf("the image %s was damaged, and is left out (%v)", name, err))
			continue
		}
		for _, part := range parts {
			if !written[part.Digest] {
				if err := imagestore.ExportBlob(ctx, blobs, part, p.ImageFile); err != nil {
					return err
				}
			}
			written[part.Digest] = true
		}
		index.Manifests, p.Report.LoadedImages = append(index.Manifests, all[name]), append(p.Report.LoadedImages, name)
	}
	if len(index.Manifests) == 0 {
		return nil
	}
	writeJSON := func(name string, value any) error {
		text, err := json.Marshal(value)
		if err != nil {
			return err
		}
		return p.ImageFile(name, int64(len(text)), bytes.NewReader(text))
	}
	return errors.Join(writeJSON(ocispec.ImageLayoutFile, ocispec.ImageLayout{Version: ocispec.ImageLayoutVersion}), writeJSON(ocispec.ImageIndexFile, index))
}

// maxNesting is that of indexes.
const maxNesting = 4

// partsOf lists a blob and all that it names, once it has found them whole. Of an
// index, a node has only the manifests for its own platform.
func partsOf(ctx context.Context, blobs content.Fetcher, blob ocispec.Descriptor, depth int) ([]ocispec.Descriptor, error) {
	if depth > maxNesting {
		return nil, errors.New("its indexes nest too deep")
	}
	if err := imagestore.ExportBlob(ctx, blobs, blob, func(_ string, _ int64, r io.Reader) error {
		_, err := io.Copy(io.Discard, r)
		return err
	}); err != nil {
		return nil, err
	}
	children, err := content.Successors(ctx, blobs, blob)
	if err != nil {
		return nil, err
	}
	parts := []ocispec.Descriptor{blob}
	for _, child := range children {
		more, err := partsOf(ctx, blobs, child, depth+1)
		if err != nil && (child.Platform == nil || child.Platform.Architecture == runtime.GOARCH && child.Platform.OS == runtime.GOOS) {
			return nil, err
		}
		parts = append(parts, more...)
	}
	return parts, nil
}
