package rootimage

import (
	"archive/tar"
	"bufio"
	"bytes"
	"cmp"
	"context"
	_ "crypto/sha256" // go-digest leaves linking the hash to its user.
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/klauspost/compress/gzip"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
)

// maxFiles bounds a root, since a corrupt SIF can have folders that hold themselves.
const maxFiles = 10_000_000

// A layer is the image's one layer, as it is written. An archive needs its size
// first, so it waits in a file.
type layer struct {
	file         *os.File
	buffer       *bufio.Writer
	gzip         *gzip.Writer
	tar          *tar.Writer
	blob, diffID digest.Digester
	files        int
	apptainer    apptainer
}

// tempFile has no name, so it goes with the process.
func tempFile(dir string) (*os.File, error) {
	f, err := os.CreateTemp(dir, "image-")
	if err == nil {
		if err = os.Remove(f.Name()); err != nil {
			f.Close()
		}
	}
	return f, err
}

// untilDone is a writer that fails once its context has ended.
type untilDone struct{ ctx context.Context }

func (u untilDone) Write(p []byte) (int, error) { return len(p), context.Cause(u.ctx) }

func newLayer(ctx context.Context, temp string) (*layer, error) {
	file, err := tempFile(temp)
	if err != nil {
		return nil, err
	}
	l := &layer{file: file, blob: digest.Canonical.Digester(), diffID: digest.Canonical.Digester(), apptainer: apptainer{}}
	l.buffer = bufio.NewWriterSize(io.MultiWriter(file, l.blob.Hash()), 1<<20)
	l.gzip, _ = gzip.NewWriterLevel(l.buffer, gzip.BestSpeed) // The level is valid.
	l.tar = tar.NewWriter(io.MultiWriter(untilDone{ctx}, l.gzip, l.diffID.Hash()))
	return l, nil
}

// add takes a file whose name is relative.
func (l *layer) add(h *tar.Header, content io.Reader) error {
	if l.files++; l.files > maxFiles {
		return fmt.Errorf("it has more than %d files", maxFiles)
	}
	h.Format = tar.FormatUnknown
	err := l.tar.WriteHeader(h)
	if err == nil && h.Typeflag == tar.TypeReg {
		_, err = io.CopyN(io.MultiWriter(l.tar, l.apptainer.keep(h)), content, h.Size)
	}
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return fmt.Errorf("it is truncated, in the file %q", h.Name)
	} else if err != nil {
		return fmt.Errorf("%q: %w", h.Name, err)
	}
	return nil
}

// finish returns the OCI archive of an image with this layer.
func (l *layer) finish(architecture string, config oci.ImageConfig) (io.ReadCloser, error) {
	if err := cmp.Or(l.tar.Close(), l.gzip.Close(), l.buffer.Flush()); err != nil {
		return nil, err
	}
	size, err := l.file.Seek(0, io.SeekCurrent)
	if err != nil {
		return nil, err
	}
	// Writes of these types to memory cannot fail.
	var head bytes.Buffer
	archive := tar.NewWriter(&head)
	begin := func(name string, size int64) {
		_ = archive.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: size})
	}
	put := func(name, mediaType string, value any) oci.Descriptor {
		data, _ := json.Marshal(value)
		d := oci.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(data), Size: int64(len(data))}
		begin(cmp.Or(name, blobName(d)), d.Size)
		_, _ = archive.Write(data)
		return d
	}
	version := specs.Versioned{SchemaVersion: 2}
	blob := oci.Descriptor{MediaType: oci.MediaTypeImageLayerGzip, Digest: l.blob.Digest(), Size: size}
	put(oci.ImageLayoutFile, "", oci.ImageLayout{Version: oci.ImageLayoutVersion})
	manifest := put("", oci.MediaTypeImageManifest, oci.Manifest{
		Versioned: version, MediaType: oci.MediaTypeImageManifest, Layers: []oci.Descriptor{blob},
		Config: put("", oci.MediaTypeImageConfig, oci.Image{
			Platform: oci.Platform{OS: "linux", Architecture: architecture}, Config: config,
			RootFS:  oci.RootFS{Type: "layers", DiffIDs: []digest.Digest{l.diffID.Digest()}},
			History: []oci.History{{CreatedBy: "kelp image load"}},
		}),
	})
	put(oci.ImageIndexFile, "", oci.Index{Versioned: version, Manifests: []oci.Descriptor{manifest}})
	begin(blobName(blob), size)
	const block = 512
	end := make([]byte, -size&(block-1)+2*block)
	return struct {
		io.Reader
		io.Closer
	}{io.MultiReader(&head, io.NewSectionReader(l.file, 0, size), bytes.NewReader(end)), l.file}, nil
}

func blobName(d oci.Descriptor) string { return oci.ImageBlobsDir + "/sha256/" + d.Digest.Encoded() }
