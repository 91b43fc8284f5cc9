// Package rootimage makes an OCI image of a root file system: an Apptainer SIF, a
// folder, or a tar of one.
package rootimage

import (
	"archive/tar"
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"regexp"
	"runtime"
	"slices"
	"strings"

	"github.com/klauspost/compress/zstd"

	"kelp/internal/sys/decompress"
)

// A Root is a file system that has been found in a stream.
type Root struct {
	stream io.Reader
	isSIF  bool
	// file is set if the stream is a whole file, which needs no copy to be read at random.
	file *os.File
	// top is the folder of a tar that has the root in it, or "".
	top string
}

// topNames are what a root file system has some of, and an image archive has none of.
var topNames = []string{
	".dockerenv", ".singularity.d", "bin", "boot", "dev", "etc", "home", "lib", "lib32", "lib64", "media", "mnt",
	"opt", "proc", "root", "run", "sbin", "srv", "sys", "tmp", "usr", "var",
}

var isOfImageArchive = regexp.MustCompile(`^(blobs|index\.json|manifest\.json|oci-layout|repositories)$|[0-9a-f]{64}`).MatchString

const (
	// searchBytes is how much of a tar is searched for one of topNames.
	searchBytes = 64 << 20
	// The magic of a SIF follows the line that makes it a program.
	sifMagic, sifMagicAt = "SIF_MAGIC\x00", 32
)

// Detect looks at the start of r. It returns the root that r has, or else nil and all of r.
func Detect(r io.Reader) (*Root, io.Reader) {
	var seen bytes.Buffer
	whole := io.MultiReader(&seen, r)
	start := bufio.NewReader(io.TeeReader(io.LimitReader(r, searchBytes), &seen))
	if magic, _ := start.Peek(sifMagicAt + len(sifMagic)); bytes.HasSuffix(magic, []byte(sifMagic)) {
		root := &Root{stream: whole, isSIF: true}
		if f, ok := r.(*os.File); ok {
			if at, err := f.Seek(0, io.SeekCurrent); err == nil && at == int64(seen.Len()) {
				root.file = f
			}
		}
		return root, nil
	}
	// With one decoder, nothing reads on in the background.
	plain, err := decompress.Reader(start, zstd.WithDecoderConcurrency(1))
	if err != nil {
		return nil, whole // The node says what is wrong with it.
	}
	defer plain.Close()
	if top, ok := findTop(tar.NewReader(io.LimitReader(plain, searchBytes))); ok {
		return &Root{stream: whole, top: top}, nil
	}
	return nil, whole
}

// findTop reads until it knows whether a tar has a root, at its top or in its one folder.
func findTop(archive *tar.Reader) (top string, isRoot bool) {
	var first, nested string
	for only := true; ; {
		h, err := archive.Next()
		if err != nil {
			return nested, only && nested != ""
		}
		parts := strings.Split(relative(h.Name), "/")
		switch {
		case parts[0] == "" || h.Typeflag == tar.TypeXGlobalHeader:
			continue
		case isOfImageArchive(parts[0]):
			return "", false
		// People also keep a whole root in a folder of one of these names.
		case slices.Contains(topNames, parts[0]) && !slices.Contains([]string{"root", "tmp", "mnt"}, parts[0]):
			return "", true
		}
		first = cmp.Or(first, parts[0])
		if only = only && parts[0] == first; len(parts) > 1 && slices.Contains(topNames, parts[1]) {
			nested = first
		}
	}
}

// relative is a name in a tar with no leading slash or dots. The root is "".
func relative(name string) string { return path.Clean("/" + name)[1:] }

// Convert returns an OCI archive of the root, and what the user should know about
// it. It keeps the image in the folder temp until the archive is closed.
func (r *Root) Convert(ctx context.Context, temp string) (_ io.ReadCloser, notes []string, _ error) {
	l, err := newLayer(ctx, temp)
	if err != nil {
		return nil, nil, err
	}
	architecture := runtime.GOARCH
	if r.isSIF {
		architecture, notes, err = r.copySIF(l, temp)
	} else {
		err = r.copyTar(l)
	}
	var archive io.ReadCloser
	if err == nil {
		config, more := l.apptainer.config()
		notes = append(notes, more...)
		archive, err = l.finish(architecture, config)
	}
	if err != nil {
		l.file.Close()
	}
	return archive, notes, err
}

func (r *Root) copyTar(l *layer) error {
	plain, err := decompress.Reader(r.stream)
	if err != nil {
		return err
	}
	defer plain.Close()
	below := func(name string) (string, error) {
		if rest, ok := strings.CutPrefix(relative(name)+"/", r.top+"/"); ok || r.top == "" {
			return relative(rest), nil
		}
		return "", fmt.Errorf("the tar has a root in %q, and also %q; make it from inside the root, with tar -C FOLDER .", r.top, name) //nolint:staticcheck,revive // The dot is tar's.
	}
	for archive := tar.NewReader(plain); ; {
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			// A compressed stream's checksum comes last.
			_, err = io.Copy(io.Discard, plain)
			return err
		} else if err != nil {
			return fmt.Errorf("the tar is truncated or corrupt: %w", err)
		} else if h.Typeflag == tar.TypeXGlobalHeader || relative(h.Name) == "" {
			continue
		}
		if h.Name, err = below(h.Name); err == nil && h.Typeflag == tar.TypeLink {
			h.Linkname, err = below(h.Linkname)
		}
		if h.Typeflag == tar.TypeGNUSparse {
			h.Typeflag = tar.TypeReg
		}
		if err == nil && h.Name != "" {
			err = l.add(h, archive)
		}
		if err != nil {
			return err
		}
	}
}

var notInName = regexp.MustCompile(`[^a-z0-9]+`)

// Name is the image's name for a root in a file or folder of this name, or "" if it gives none.
func Name(file string) string {
	name := strings.ToLower(path.Base(file))
	for _, extension := range []string{".gz", ".zst", ".xz", ".bz2", ".tar", ".tgz", ".sif"} {
		name = strings.TrimSuffix(name, extension)
	}
	if name = strings.Trim(notInName.ReplaceAllString(name, "-"), "-"); name == "" {
		return ""
	}
	return "localhost/" + name + ":latest"
}
