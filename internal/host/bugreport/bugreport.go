// Package bugreport writes the archive for a bug report. It takes text only, and
// removes from all of it the secrets that it was told of and whatever has the
// shape of one.
package bugreport

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"io"
	"maps"
	"path"
	"slices"
	"time"
)

// maxFile is how much of a file's end a bundle keeps.
const maxFile = 4 << 20

// A Bundle gathers files and secrets, in any order. Its zero value is empty.
type Bundle struct {
	Secrets Secrets
	files   map[string]*tail
}

// Create adds a file.
func (b *Bundle) Create(name string) io.Writer {
	if b.files == nil {
		b.files = map[string]*tail{}
	}
	b.files[name] = &tail{}
	return b.files[name]
}

// Pack writes a gzipped tar archive with the files in the given folder.
func (b *Bundle) Pack(w io.Writer, folder string, date time.Time) error {
	redact := b.Secrets.redactor()
	compressed := gzip.NewWriter(w)
	archive := tar.NewWriter(compressed)
	for _, name := range slices.Sorted(maps.Keys(b.files)) {
		text := redact(b.files[name].String())
		header := &tar.Header{Name: path.Join(folder, name), Mode: 0o600, Size: int64(len(text)), ModTime: date}
		if err := archive.WriteHeader(header); err != nil {
			return err
		}
		if _, err := io.WriteString(archive, text); err != nil {
			return err
		}
	}
	return errors.Join(archive.Close(), compressed.Close())
}

// tail keeps the last maxFile bytes that were written to it.
type tail struct {
	kept bytes.Buffer
	cut  bool
}

func (t *tail) Write(p []byte) (int, error) {
	t.kept.Write(p)
	if extra := t.kept.Len() - maxFile; extra > 0 {
		t.kept.Next(extra)
		t.cut = true
	}
	return len(p), nil
}

func (t *tail) String() string {
	if !t.cut {
		return t.kept.String()
	}
	// Half a line may hold half a secret, which nothing would recognise.
	_, whole, _ := bytes.Cut(t.kept.Bytes(), []byte("\n"))
	return "[earlier lines are left out]\n" + string(whole)
}
