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
	if err := writeJSON(out, manifestEntry, m); err != nil {
		return nil, err
	}
	s, err := scan(tar.NewReader(fromNode), func(h *tar.Header, content io.Reader) error {
		if err := out.WriteHeader(h); err != nil {
			return err
		}
		_, err := io.Copy(out, content)
		return err
	})
	if err != nil {
		return nil, err
	}
	s.Manifest = m
	return s, errors.Join(out.Close(), z.Close())
}

func fixedHeader(name string, size int64) *tar.Header {
	return &tar.Header{Typeflag: tar.TypeReg, Name: name, Size: size, Mode: 0o600, ModTime: time.Now()}
}

func writeFile(out *tar.Writer, name string, content []byte) error {
	if err := out.WriteHeader(fixedHeader(name, int64(len(content)))); err != nil {
		return err
	}
	_, err := out.Write(content)
	return err
}

func writeJSON(out *tar.Writer, name string, value any) error {
	text, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return err
	}
	return writeFile(out, name, append(text, '\n'))
}
