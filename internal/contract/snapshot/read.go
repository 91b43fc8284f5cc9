package snapshot

import (
	"archive/tar"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"

	"github.com/klauspost/compress/zstd"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/owners"
	"kelp/internal/sys/untrusted"
)

// Summary is what a whole reading of a snapshot found.
type Summary struct {
	Manifest
	Report
	// CA is the authority's certificate.
	CA []byte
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
	var size int64
	s, err := read(r, func(h *tar.Header, content io.Reader) error {
		size += blockSize
		return eachRun(h, content, func(run []byte, _ int64) error { size += int64(len(run)); return nil })
	})
	if err != nil {
		return nil, err
	}
	s.Bytes = size
	return s, nil
}

// maxWindow bounds the memory that a file can make the decompressor take.
const maxWindow = 128 << 20

// visitor takes an entry that has passed the checks.
type visitor func(h *tar.Header, content io.Reader) error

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
	s.Manifest = manifest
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

// scan checks and visits the entries after the manifest.
func scan(archive *tar.Reader, visit visitor) (*Summary, error) {
	s, check := &Summary{}, newChecker()
	for {
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return s, check.finish()
		} else if errors.Is(err, tar.ErrHeader) {
			return nil, fmt.Errorf("it is corrupt (%w)", err)
		} else if err != nil {
			return nil, err
		}
		if h, err = check.admit(h); err != nil {
			return nil, err
		}
		content, err := s.note(h, archive)
		if err == nil {
			err = visit(h, content)
		}
		if err != nil {
			return nil, err
		}
	}
}

// note adds an entry to the summary, and returns its content.
func (s *Summary) note(h *tar.Header, content io.Reader) (io.Reader, error) {
	if strings.HasPrefix(h.Name, ImagesPrefix) {
		s.ImageBytes += h.Size
	}
	s.HasFiles = s.HasFiles || h.Typeflag != tar.TypeDir && IsVolume("/"+h.Name) && !MadeByNode("/"+h.Name, h.Size == 0)
	if h.Name != ReportEntry && Keys[h.Name] != nodefs.CACert {
		uid, gid := owners.Highest(uint32(h.Uid), uint32(h.Gid), attributesOf(h))
		if uid > s.UID.ID {
			s.UID = Owner{uid, "/" + h.Name}
		}
		if gid > s.GID.ID {
			s.GID = Owner{gid, "/" + h.Name}
		}
		return content, nil
	}
	text, err := io.ReadAll(content)
	if err != nil {
		return nil, err
	}
	if h.Name != ReportEntry {
		s.CA = text
	} else if err := json.Unmarshal(text, &s.Report); err != nil {
		return nil, fmt.Errorf("its %s is corrupt", ReportEntry)
	}
	for _, texts := range [][]string{s.OtherNodes, s.LoadedImages, s.Warnings} {
		for i := range texts {
			texts[i] = untrusted.Text(texts[i])
		}
	}
	return bytes.NewReader(text), nil
}

func attributesOf(h *tar.Header) map[string][]byte {
	attributes := map[string][]byte{}
	for key, value := range h.PAXRecords {
		if name, ok := strings.CutPrefix(key, AttributePrefix); ok {
			attributes[name] = []byte(value)
		}
	}
	return attributes
}
