package snapshot

import (
	"archive/tar"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"

	"github.com/klauspost/compress/zstd"

	"kelp/internal/sys/untrusted"
)

// Summary is what a whole reading of a snapshot found.
type Summary struct {
	Manifest
	// Contents are those of the node that saved it.
	Contents
	// Others has the other nodes' parts, by the nodes' names.
	Others map[string]*Contents
	// CA is the authority's certificate.
	CA []byte
}

// Contents describe what a snapshot has of one node.
type Contents struct {
	Report
	// Bytes is about the room that the files take on a disk, and ImageBytes the
	// images' part of it.
	Bytes, ImageBytes int64
	// HasFiles is set if the volumes have any file of the user's.
	HasFiles bool
	// UID and GID are the highest that the volumes use.
	UID, GID Owner
}

// Owner is an ID, and a file that uses it.
type Owner struct {
	ID   uint32
	File string
}

// Verify reads a snapshot to its end, and fails unless all of it is sound.
func Verify(r io.Reader) (*Summary, error) {
	sizes := map[string]int64{}
	s, err := read(r, func(node string, h *tar.Header, content io.Reader) error {
		sizes[node] += blockSize
		return eachRun(h, content, func(run []byte, _ int64) error { sizes[node] += int64(len(run)); return nil })
	})
	if err != nil {
		return nil, err
	}
	s.Bytes = sizes[""]
	for node, part := range s.Others {
		part.Bytes = sizes[node]
	}
	return s, nil
}

// maxWindow bounds the memory that a file can make the decompressor take.
const maxWindow = 128 << 20

// visitor takes an entry that has passed the checks. In another node's part, it gets
// that node's name, and the entry's name within the part.
type visitor func(node string, h *tar.Header, content io.Reader) error

func read(r io.Reader, visit visitor) (*Summary, error) {
	z, err := zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxWindow))
	if err != nil {
		return nil, err
	}
	defer z.Close()
	plain := damageReader{z}
	archive := tar.NewReader(plain)
	manifest, err := readManifest(archive)
	if err != nil {
		return nil, err
	}
	s, err := scan(archive, visit)
	if err != nil {
		return nil, err
	}
	if err := s.complete(manifest); err != nil {
		return nil, err
	}
	// The checksum comes last. Other tars pad their end.
	const maxPadding = 1 << 20
	if n, err := io.Copy(io.Discard, io.LimitReader(plain, maxPadding)); err != nil {
		return nil, err
	} else if n == maxPadding {
		return nil, errors.New("it goes on after its end")
	}
	return s, nil
}

var errNotSnapshot = errors.New("it is not a kelp snapshot")

// damageReader words the decompressor's errors for the user.
type damageReader struct{ z *zstd.Decoder }

func (d damageReader) Read(p []byte) (int, error) {
	n, err := d.z.Read(p)
	switch {
	case err == nil, err == io.EOF:
	case errors.Is(err, io.ErrUnexpectedEOF):
		err = errors.New("it is truncated")
	case errors.Is(err, zstd.ErrMagicMismatch):
		err = fmt.Errorf("%w, or has other data at its end", errNotSnapshot)
	default:
		err = fmt.Errorf("it is corrupt or cannot be read (%w)", err)
	}
	return n, err
}

var machineID = regexp.MustCompile(`^[0-9a-f]{32}$`)

func readManifest(archive *tar.Reader) (m Manifest, err error) {
	h, err := archive.Next()
	switch {
	case errors.Is(err, errNotSnapshot), errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF), errors.Is(err, tar.ErrHeader):
		return m, errNotSnapshot
	case err != nil:
		return m, err
	case h.Name != manifestEntry || checkFixed(h, maxJSON) != nil:
		return m, fmt.Errorf("%w: it does not start with %s", errNotSnapshot, manifestEntry)
	}
	text, err := io.ReadAll(archive)
	if err != nil {
		return m, err
	}
	// A later format's other fields may not parse.
	var header struct {
		Format int `json:"format"`
	}
	if json.Unmarshal(text, &header) == nil && header.Format > Format {
		return m, fmt.Errorf("it was written by a newer kelp (format %d; this one reads up to %d); upgrade kelp", header.Format, Format)
	}
	if err = json.Unmarshal(text, &m); err == nil && (m.Format < 1 || !m.Addresses.Complete() || !machineID.MatchString(m.MachineID)) {
		err = errors.New("fields are missing")
	}
	if err != nil {
		return m, fmt.Errorf("its %s is corrupt (%s)", manifestEntry, untrusted.Text(err.Error()))
	}
	m.Kelp, m.Kubernetes, m.Architecture = untrusted.Text(m.Kelp), untrusted.Text(m.Kubernetes), untrusted.Text(m.Architecture)
	return m, nil
}
