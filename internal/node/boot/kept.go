package boot

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"kelp/internal/contract/nodefs"
	"kelp/internal/sys/mount"
)

// enterKeptRoot makes nodefs.Kept the node's root, so that a hostPath is on disk
// wherever it is. Pods may have left any link in that folder, which is why the
// host never opens it, and init only does once the host's root is gone.
func enterKeptRoot() error {
	const next = "/next"
	if err := os.MkdirAll(nodefs.Kept, 0o755); err != nil {
		return err
	}
	// The runtime passes through it as a pod's own user.
	if err := os.Chmod(nodefs.Kept, 0o755); err != nil {
		return err
	}
	if err := mount.Bind(nodefs.Kept, next); err != nil {
		return err
	}
	for _, dir := range nodefs.NotKept {
		if err := ensureDir(next + dir); err != nil {
			return err
		}
		if err := mount.Bind(dir, next+dir); err != nil {
			return err
		}
	}
	if err := os.Chdir(next); err != nil {
		return err
	}
	return pivot()
}

// ensureDir makes path a folder that is reached through no link.
func ensureDir(path string) error {
	if path == "/" {
		return nil
	}
	if err := ensureDir(filepath.Dir(path)); err != nil {
		return err
	}
	return ensure(path, fs.FileMode.IsDir, func() error { return os.Mkdir(path, 0o755) })
}

// ensureFile makes path a regular file, to mount another on.
func ensureFile(path string) error {
	if err := ensureDir(filepath.Dir(path)); err != nil {
		return err
	}
	return ensure(path, fs.FileMode.IsRegular, func() error { return os.WriteFile(path, nil, 0o644) })
}

// ensureLink makes path a link to target. Its folder must exist.
func ensureLink(path, target string) error {
	fits := func(fs.FileMode) bool { now, _ := os.Readlink(path); return now == target }
	return ensure(path, fits, func() error { return os.Symlink(target, path) })
}

// ensure creates path unless what is there fits. What does not fit is a pod's,
// so it is renamed and not removed.
func ensure(path string, fits func(fs.FileMode) bool, create func() error) error {
	info, err := os.Lstat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return create()
	case err != nil || fits(info.Mode()):
		return err
	}
	aside := path + ".moved-" + rand.Text()[:8]
	fmt.Fprintf(os.Stderr, "the node needs %s for itself, so what was there is now %s\n", path, aside)
	if err := os.Rename(path, aside); err != nil {
		return err
	}
	return create()
}
