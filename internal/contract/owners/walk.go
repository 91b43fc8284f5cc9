package owners

import (
	"errors"
	"fmt"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// maxDepth bounds the nesting of folders, each of which stays open in a walk.
const maxDepth = 500

// below keeps a lookup from links and other mounts. A pod may be changing the
// files meanwhile, and a mount in there may be the user's own folder.
const below = unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV

// file is an open file of any kind, a link too.
type file struct {
	fd   int
	stat unix.Stat_t
}

func open(dir int, name string, resolve uint64) (*file, error) {
	fd, err := unix.Openat2(dir, name, &unix.OpenHow{Flags: unix.O_PATH | unix.O_NOFOLLOW | unix.O_CLOEXEC, Resolve: resolve})
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: name, Err: err}
	}
	f := &file{fd: fd}
	if err := unix.Fstat(fd, &f.stat); err != nil {
		f.close()
		return nil, &os.PathError{Op: "stat", Path: name, Err: err}
	}
	return f, nil
}

func (f *file) close() { _ = unix.Close(f.fd) }

// procPath names f for the calls that take no O_PATH descriptor.
func (f *file) procPath() string { return "/proc/self/fd/" + strconv.Itoa(f.fd) }

// walk visits all below path, and then path.
func walk(path string, visit func(*file) error) error {
	top, err := open(unix.AT_FDCWD, path, 0)
	if err != nil {
		return err
	}
	defer top.close()
	return top.walk(path, 0, visit)
}

func (f *file) walk(path string, depth int, visit func(*file) error) error {
	if depth > maxDepth {
		return fmt.Errorf("%.200s...: folders nest more than %d deep", path, maxDepth)
	}
	names, err := f.names()
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	for _, name := range names {
		child, err := f.child(name)
		if err != nil {
			return fmt.Errorf("%s: %w", path, err)
		} else if child == nil {
			continue
		}
		err = child.walk(path+"/"+name, depth+1, visit)
		child.close()
		if err != nil {
			return err
		}
	}
	if err := visit(f); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

// child opens a file in f. It is nil for one that is gone, or is another mount.
func (f *file) child(name string) (*file, error) {
	child, err := open(f.fd, name, below)
	if errors.Is(err, unix.EXDEV) || errors.Is(err, os.ErrNotExist) {
		return nil, nil
	}
	return child, err
}

// names lists f, if it is a folder that still exists.
func (f *file) names() (names []string, err error) {
	if f.stat.Mode&unix.S_IFMT != unix.S_IFDIR {
		return nil, nil
	}
	dir, err := os.Open(f.procPath())
	if err == nil {
		defer dir.Close()
		names, err = dir.Readdirnames(-1)
	}
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	}
	return names, err
}
