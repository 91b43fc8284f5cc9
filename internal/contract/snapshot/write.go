package snapshot

import (
	"archive/tar"
	"encoding/json"
	"errors"
	"io"
	"time"

	"github.com/klauspost/compress/zstd"
)

// Write makes a snapshot of a manifest and of what a node's Packer sends.
func Write(w io.Writer, m Manifest, fromNode io.Reader) (*Summary, error) {
	z, err := zstd.NewWriter(w, zstd.WithEncoderCRC(true))
	if err != nil {
		return nil, err
	}
	defer z.Close()
	out := tar.NewWriter(z)
	m.Format = Format
	if err := WriteJSON(out, manifestEntry, m); err != nil {
		return nil, err
	}
	s, err := scan(tar.NewReader(fromNode), func(h *tar.Header, content io.Reader) error {
		if err := out.WriteHeader(h); err != nil {
			return err
		}
		// Reading it as a restore would also checks it.
		return eachRun(h, io.TeeReader(content, out), func([]byte, int64) error { return nil })
	})
	if err != nil {
		return nil, err
	}
	s.Manifest = m
	return s, errors.Join(out.Close(), z.Close())
}

// FixedHeader is the header of an entry that is no volume's.
func FixedHeader(name string, size int64) *tar.Header {
	return &tar.Header{Typeflag: tar.TypeReg, Name: name, Size: size, Mode: 0o600, ModTime: time.Now()}
}

// WriteFile writes such an entry.
func WriteFile(out *tar.Writer, name string, content []byte) error {
	if err := out.WriteHeader(FixedHeader(name, int64(len(content)))); err != nil {
		return err
	}
	_, err := out.Write(content)
	return err
}

// WriteJSON writes such an entry, as JSON.
func WriteJSON(out *tar.Writer, name string, value any) error {
	text, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return err
	}
	return WriteFile(out, name, append(text, '\n'))
}
