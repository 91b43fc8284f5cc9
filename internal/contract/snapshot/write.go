package snapshot

import (
	"archive/tar"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/klauspost/compress/zstd"
)

// Write makes a snapshot of a manifest and of what a node's Packer sends. registry, if
// set, writes the files of the cluster's registry. The format is the newest, unless
// the manifest asks for format 1.
func Write(w io.Writer, m Manifest, fromNode io.Reader, registry func(FileWriter) error) (*Summary, error) {
	z, err := zstd.NewWriter(w, zstd.WithEncoderCRC(true))
	if err != nil {
		return nil, err
	}
	defer z.Close()
	out := tar.NewWriter(z)
	m.Format = cmp.Or(m.Format, Format)
	if err := WriteJSON(out, manifestEntry, m); err != nil {
		return nil, err
	}
	write := copyTo(out)
	if m.Format == 1 {
		write = (&format1{out: out, manifest: m, begun: map[string]bool{}}).add
	} else if registry != nil {
		if err := registry(func(name string, size int64, content io.Reader) error {
			return CopyEntry(out, registryPrefix+name, size, content)
		}); err != nil {
			return nil, err
		}
	}
	s, err := scan(tar.NewReader(fromNode), func(node string, h *tar.Header, content io.Reader) error {
		if isRegistry(h.Name) {
			return fmt.Errorf("the entry %.200q is not the node's to send", h.Name)
		}
		return write(node, h, content)
	})
	if err == nil {
		err = s.complete(m)
	}
	if err != nil {
		return nil, err
	}
	return s, errors.Join(out.Close(), z.Close())
}

// copyTo writes each entry to its node's place in an archive.
func copyTo(out *tar.Writer) visitor {
	return func(node string, h *tar.Header, content io.Reader) error {
		if err := out.WriteHeader(renamed(h, func(name string) string { return partPrefix(node) + name })); err != nil {
			return err
		}
		// Reading it as a restore would also checks it.
		return eachRun(h, io.TeeReader(content, out), func([]byte, int64) error { return nil })
	}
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
