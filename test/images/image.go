// Package images builds the container images that tests run, from Debian's
// packages and from Go source, so that no test needs a public registry. It
// installs nothing on the machine, and keeps what it builds in kelp/images
// under the user's cache folder.
package images

import (
	"bytes"
	"compress/gzip"
	"context"
	_ "crypto/sha256" // go-digest leaves linking the hash to its user
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"

	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
)

// Image is the recipe for an image.
type Image struct {
	// Name is a repository and tag, such as nginx:1.
	Name   string
	Config oci.ImageConfig
	Layers []Layer
}

// Format is a kind of archive, by skopeo's name for it.
type Format string

// The formats that `docker save` and `podman save` write.
const (
	DockerArchive Format = "docker-archive"
	OCIArchive    Format = "oci-archive"
)

// Archive returns a tar file in which the image is named ref.
func (im Image) Archive(ctx context.Context, format Format, ref string) (string, error) {
	layout, err := im.Layout(ctx)
	if err != nil {
		return "", err
	}
	dir, err := cached("archive", []any{im, format, ref}, func(dir string) error {
		_, err := output(exec.CommandContext(ctx, "skopeo", "--insecure-policy", "copy",
			"oci:"+layout, fmt.Sprintf("%s:%s/image.tar:%s", format, dir, ref)))
		return err
	})
	return filepath.Join(dir, "image.tar"), err
}

// Layout returns a folder that holds the image as an OCI layout.
func (im Image) Layout(ctx context.Context) (string, error) {
	dir, err := cached("image", im, func(dir string) error { return im.build(ctx, dir) })
	if err != nil {
		return "", fmt.Errorf("build image %s: %w", im.Name, err)
	}
	return dir, nil
}

func (im Image) build(ctx context.Context, dir string) error {
	blobs := filepath.Join(dir, "blobs", "sha256")
	if err := os.MkdirAll(blobs, 0o755); err != nil {
		return err
	}
	config := oci.Image{
		Platform: oci.Platform{OS: "linux", Architecture: runtime.GOARCH},
		Config:   im.Config, RootFS: oci.RootFS{Type: "layers"},
	}
	version := specs.Versioned{SchemaVersion: 2}
	manifest := oci.Manifest{Versioned: version, MediaType: oci.MediaTypeImageManifest}
	for _, l := range im.Layers {
		built, err := l.build(ctx)
		if err != nil {
			return err
		}
		blob := filepath.Join(built, "blob")
		layer, diffID, err := describeLayer(blob)
		if err != nil {
			return err
		}
		if err := os.Link(blob, filepath.Join(blobs, layer.Digest.Encoded())); err != nil {
			return err
		}
		manifest.Layers = append(manifest.Layers, layer)
		config.RootFS.DiffIDs = append(config.RootFS.DiffIDs, diffID)
		config.History = append(config.History, oci.History{CreatedBy: "kelp's tests"}) // Podman builds on no image without it.
	}

	var errs []error
	encode := func(v any) []byte {
		data, err := json.Marshal(v)
		errs = append(errs, err)
		return data
	}
	store := func(mediaType string, v any) oci.Descriptor {
		data := encode(v)
		d := oci.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(data), Size: int64(len(data))}
		errs = append(errs, os.WriteFile(filepath.Join(blobs, d.Digest.Encoded()), data, 0o644))
		return d
	}
	manifest.Config = store(oci.MediaTypeImageConfig, config)
	index := encode(oci.Index{Versioned: version, Manifests: []oci.Descriptor{store(manifest.MediaType, manifest)}})
	marker := encode(oci.ImageLayout{Version: oci.ImageLayoutVersion})
	return errors.Join(errors.Join(errs...),
		os.WriteFile(filepath.Join(dir, oci.ImageIndexFile), index, 0o644),
		os.WriteFile(filepath.Join(dir, oci.ImageLayoutFile), marker, 0o644))
}

// describeLayer digests a layer as it is stored and as it is unpacked.
func describeLayer(path string) (d oci.Descriptor, diffID digest.Digest, err error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return d, "", err
	}
	d = oci.Descriptor{MediaType: oci.MediaTypeImageLayerGzip, Digest: digest.FromBytes(data), Size: int64(len(data))}
	z, err := gzip.NewReader(bytes.NewReader(data))
	if err != nil {
		return d, "", err
	}
	diffID, err = digest.FromReader(z)
	return d, diffID, err
}
