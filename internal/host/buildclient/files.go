package buildclient

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"

	"github.com/moby/buildkit/client"
	"github.com/moby/buildkit/frontend/dockerui"
	"github.com/moby/buildkit/util/staticfs"
	"github.com/moby/patternmatcher"
	"github.com/moby/patternmatcher/ignorefile"
	"github.com/opencontainers/go-digest"
	"github.com/tonistiigi/fsutil"
	"github.com/tonistiigi/fsutil/types"

	"kelp/internal/contract/build"
)

// maxFileSize bounds a Dockerfile and its .dockerignore.
const maxFileSize = 4 << 20

// dockerfileName is the Dockerfile's path, or what to call it if it has none.
func dockerfileName(r build.Request) string {
	if r.Dockerfile == "-" {
		return "standard input"
	} else if r.Dockerfile != "" {
		return r.Dockerfile
	}
	for _, name := range []string{"Dockerfile", "dockerfile", "Containerfile"} {
		if _, err := os.Lstat(filepath.Join(r.Context, name)); err == nil {
			return filepath.Join(r.Context, name)
		}
	}
	return filepath.Join(r.Context, "Dockerfile")
}

// addFiles offers the builder the Dockerfile and the context. BuildKit's own client
// offers both whole folders, and leaves .dockerignore to the builder.
func addFiles(o *client.SolveOpt, r build.Request, fail func(error)) (cleanUp func(), _ error) {
	root, err := os.OpenRoot(r.Context)
	if err != nil {
		return func() {}, fmt.Errorf("the context must be a folder: %w", err)
	}
	cleanUp = func() { root.Close() }
	name := dockerfileName(r)
	var dockerfile []byte
	if r.Dockerfile == "-" {
		dockerfile, err = readLimited(os.Stdin, name)
	} else {
		dockerfile, err = readFile(name)
	}
	if err != nil {
		return cleanUp, fmt.Errorf("read the Dockerfile: %w", err)
	}
	ignored, err := readIgnored(name+".dockerignore", filepath.Join(r.Context, ".dockerignore"))
	if err != nil {
		return cleanUp, err
	}
	files, err := fsutil.NewFilterFS(plainPaths{fsutil.NewRootFS(fsutil.NewRoot(root)), root, fail}, &fsutil.FilterOpt{ExcludePatterns: ignored.patterns})
	if err != nil {
		return cleanUp, fmt.Errorf("%s: %w", ignored.file, err)
	}
	definition := staticfs.NewFS()
	for file, data := range map[string][]byte{dockerui.DefaultDockerfileName: dockerfile, dockerui.DefaultDockerfileName + ".dockerignore": ignored.text} {
		definition.Add(file, &types.Stat{Mode: 0o644}, data)
	}
	o.LocalMounts = map[string]fsutil.FS{dockerui.DefaultLocalNameContext: files, dockerui.DefaultLocalNameDockerfile: definition}
	// By this the builder finds its copy of the folder, and asks only for what has changed.
	o.SharedKey, err = filepath.Abs(r.Context)
	o.SharedKey = digest.FromString(o.SharedKey).Encoded()
	return cleanUp, err
}

// plainPaths gives each file one name, so that .dockerignore cannot be got round by
// way of a link or of dots.
type plainPaths struct {
	fsutil.FS
	root *os.Root
	// fail must end the build. The sender takes a file that it cannot open for an empty
	// one, and hangs after a read has failed.
	fail func(error)
}

func (p plainPaths) check(name string) error {
	if !fs.ValidPath(name) {
		return fs.ErrNotExist
	}
	for ; name != "."; name = path.Dir(name) {
		if info, err := p.root.Lstat(name); err == nil && info.Mode().Type() == fs.ModeSymlink {
			return fs.ErrNotExist
		}
	}
	return nil
}

func (p plainPaths) Open(name string) (io.ReadCloser, error) {
	if err := p.check(name); err != nil {
		return nil, err
	}
	f, err := p.FS.Open(name)
	if err != nil {
		p.fail(err)
		return nil, err
	}
	return watched{f, p.fail}, nil
}

type watched struct {
	io.ReadCloser
	fail func(error)
}

func (w watched) Read(p []byte) (int, error) {
	n, err := w.ReadCloser.Read(p)
	if err != nil && err != io.EOF {
		w.fail(err)
	}
	return n, err
}

func (p plainPaths) Walk(ctx context.Context, start string, visit fs.WalkDirFunc) error {
	start = path.Clean("./" + start)
	if err := p.check(path.Dir(start)); err != nil || start == ".." {
		return fs.ErrNotExist
	}
	return p.FS.Walk(ctx, start, visit)
}

type ignoreFile struct {
	file     string
	text     []byte
	patterns []string
}

// readIgnored reads the first of the files that exists.
func readIgnored(files ...string) (f ignoreFile, err error) {
	for _, f.file = range files {
		if f.text, err = readFile(f.file); errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err == nil {
			f.patterns, err = ignorefile.ReadAll(bytes.NewReader(f.text))
		}
		if err != nil {
			return f, fmt.Errorf("%s: %w", f.file, err)
		}
		for _, pattern := range f.patterns {
			if _, err := patternmatcher.New([]string{pattern}); err != nil {
				before, _, _ := bytes.Cut(f.text, []byte(pattern))
				return f, fmt.Errorf("%s:%d: %q: %w", f.file, 1+bytes.Count(before, []byte("\n")), pattern, err)
			}
		}
		break
	}
	return f, nil
}

func readFile(name string) ([]byte, error) {
	f, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return readLimited(f, name)
}

func readLimited(r io.Reader, name string) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(r, maxFileSize+1))
	if len(data) > maxFileSize {
		return nil, fmt.Errorf("%s is larger than %d MiB", name, maxFileSize>>20)
	}
	return data, err
}
