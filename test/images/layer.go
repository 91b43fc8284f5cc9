package images

import (
	"archive/tar"
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/opencontainers/go-digest"
)

// Layer is the recipe for one layer. Its parts are laid down in this order.
type Layer struct {
	// Packages are unpacked with their dependencies, but for those that match
	// a pattern in Except or that Over and their dependencies include. No
	// package's scripts run.
	Packages, Except, Over []string
	// Busybox adds a static busybox and its links, in /bin.
	Busybox bool
	// Programs are Go programs by path in the image, each one source file that
	// uses only the standard library.
	Programs map[string]string
	Files    []File
}

// File is a file, or a folder if Path ends in a slash, or a symbolic link.
type File struct {
	Path, Content, Link string
	// Mode is 0644 by default, and 0755 for a folder.
	Mode int64
	// Owner is the user and group ID.
	Owner int
	// Sum identifies the content of a file that Copy made.
	Sum digest.Digest `json:",omitempty"`

	source string
}

// Copy is a File with the content of one of the machine's, which may be large.
func Copy(source, path string, mode int64) (File, error) {
	f, err := os.Open(source)
	if err != nil {
		return File{}, err
	}
	defer f.Close()
	sum, err := digest.FromReader(f)
	return File{Path: path, Mode: mode, Sum: sum, source: source}, err
}

// build returns a folder with the compressed layer in the file "blob".
func (l Layer) build(ctx context.Context) (string, error) {
	return cached("layer", l, func(dir string) error {
		scratch := filepath.Join(dir, "scratch")
		if err := os.Mkdir(scratch, 0o755); err != nil {
			return err
		}
		f, err := os.Create(filepath.Join(dir, "blob"))
		if err != nil {
			return err
		}
		z, _ := gzip.NewWriterLevel(f, gzip.BestSpeed)
		w := &layerWriter{tar: tar.NewWriter(z), scratch: scratch, seen: map[string]bool{".": true}}
		return errors.Join(w.write(ctx, l), w.tar.Close(), z.Close(), f.Close(), os.RemoveAll(scratch))
	})
}

type layerWriter struct {
	tar     *tar.Writer
	scratch string
	seen    map[string]bool
}

func (w *layerWriter) write(ctx context.Context, l Layer) error {
	if len(l.Packages) > 0 {
		if err := w.packages(ctx, l); err != nil {
			return err
		}
	}
	var files []File
	if l.Busybox {
		var err error
		if files, err = busybox(ctx); err != nil {
			return err
		}
	}
	for name, source := range l.Programs {
		program, err := compile(ctx, w.scratch, source)
		if err != nil {
			return err
		}
		files = append(files, File{Path: name, Content: string(program), Mode: 0o755})
	}
	for _, f := range append(files, l.Files...) {
		if f.source != "" {
			content, err := os.ReadFile(f.source)
			if err != nil {
				return err
			}
			f.Content = string(content)
		}
		if err := w.add(f.header(), strings.NewReader(f.Content)); err != nil {
			return err
		}
	}
	return nil
}

func (f File) header() *tar.Header {
	h := &tar.Header{Name: f.Path, Uid: f.Owner, Gid: f.Owner, ModTime: time.Unix(1e9, 0)}
	switch {
	case f.Link != "":
		h.Typeflag, h.Mode, h.Linkname = tar.TypeSymlink, 0o777, f.Link
	case strings.HasSuffix(f.Path, "/"):
		h.Typeflag, h.Mode = tar.TypeDir, cmp.Or(f.Mode, 0o755)
	default:
		h.Typeflag, h.Mode, h.Size = tar.TypeReg, cmp.Or(f.Mode, 0o644), int64(len(f.Content))
	}
	return h
}

func (w *layerWriter) add(h *tar.Header, content io.Reader) error {
	name := path.Clean("./" + h.Name)
	if parent := path.Dir(name); !w.seen[parent] {
		if err := w.add(File{Path: parent + "/"}.header(), strings.NewReader("")); err != nil {
			return err
		}
	}
	w.seen[name], h.Name = true, name
	if err := w.tar.WriteHeader(h); err != nil {
		return err
	}
	_, err := io.Copy(w.tar, content)
	return err
}

var unwanted = []string{"usr/share/doc/", "usr/share/man/", "usr/share/info/", "usr/share/locale/", "/lib/bitcode/"}

func (w *layerWriter) packages(ctx context.Context, l Layer) error {
	except := l.Except
	if len(l.Over) > 0 {
		below, err := closure(ctx, l.Over, nil)
		if err != nil {
			return err
		}
		except = slices.Concat(except, below)
	}
	names, err := closure(ctx, l.Packages, except)
	if err != nil {
		return err
	}
	debs, err := download(ctx, w.scratch, names)
	if err != nil {
		return err
	}
	for _, deb := range debs {
		data, err := output(exec.CommandContext(ctx, "dpkg-deb", "--fsys-tarfile", deb))
		if err != nil {
			return err
		}
		if err := w.merge(tar.NewReader(bytes.NewReader(data))); err != nil {
			return err
		}
	}
	return nil
}

func (w *layerWriter) merge(r *tar.Reader) error {
	for {
		h, err := r.Next()
		if err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		if w.seen[path.Clean(h.Name)] || slices.ContainsFunc(unwanted, func(s string) bool { return strings.Contains(h.Name, s) }) {
			continue
		}
		if err := w.add(h, r); err != nil {
			return err
		}
	}
}

func busybox(ctx context.Context) ([]File, error) {
	dir, err := Unpacked(ctx, "busybox-static")
	if err != nil {
		return nil, err
	}
	program := filepath.Join(dir, "bin/busybox")
	if _, err := os.Stat(program); err != nil {
		program = filepath.Join(dir, "usr/bin/busybox")
	}
	content, err := os.ReadFile(program)
	if err != nil {
		return nil, err
	}
	applets, err := output(exec.CommandContext(ctx, program, "--list"))
	files := []File{{Path: "/bin/busybox", Content: string(content), Mode: 0o755}}
	for applet := range strings.FieldsSeq(string(applets)) {
		if applet != "busybox" {
			files = append(files, File{Path: "/bin/" + applet, Link: "busybox"})
		}
	}
	return files, err
}

func compile(ctx context.Context, dir, source string) ([]byte, error) {
	if err := os.WriteFile(filepath.Join(dir, "main.go"), []byte(source), 0o644); err != nil {
		return nil, err
	}
	cmd := exec.CommandContext(ctx, "go", "build", "-trimpath", "-ldflags=-s", "-o", "program", "main.go")
	cmd.Dir, cmd.Env = dir, append(os.Environ(), "CGO_ENABLED=0")
	if _, err := output(cmd); err != nil {
		return nil, err
	}
	return os.ReadFile(filepath.Join(dir, "program"))
}
