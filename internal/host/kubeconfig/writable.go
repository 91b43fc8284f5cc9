package kubeconfig

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// writable returns the file that an edit of path replaces, and fails where
// kubectl could not write. A kubeconfig is often a link into a folder of dotfiles.
func writable(path string) (string, error) {
	target, err := followLinks(path)
	if err == nil {
		err = cmp.Or(mayWrite(target), mayWrite(filepath.Dir(target)))
	}
	if err == nil && target != path {
		err = mayWrite(filepath.Dir(path)) // The lock lies beside the link.
	}
	if err != nil {
		return "", fmt.Errorf("cannot write the kubeconfig %s: %w; mend that, or name another with --kubeconfig", path, err)
	}
	return target, nil
}

// followLinks is filepath.EvalSymlinks for a file that need not exist.
func followLinks(path string) (string, error) {
	const maxLinks = 40
	for range maxLinks {
		target, err := os.Readlink(path)
		if err != nil {
			return path, nil
		}
		if !filepath.IsAbs(target) {
			// Not joined, since .. after a link is not the folder above that link.
			target = filepath.Dir(path) + "/" + target
		}
		dir, name := filepath.Split(target)
		if dir, err = filepath.EvalSymlinks(dir); err != nil {
			return "", fmt.Errorf("it is a link to %s: %w", target, err)
		}
		path = filepath.Join(dir, name)
	}
	return "", unix.ELOOP
}

// mayWrite fails if the user may not write to path, or make it.
func mayWrite(path string) error {
	var st unix.Stat_t
	err := unix.Stat(path, &st)
	if errors.Is(err, fs.ErrNotExist) && path != filepath.Dir(path) {
		return mayWrite(filepath.Dir(path))
	} else if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	// The keeper is the root of a user namespace, whom no mode of the user's stops.
	if int(st.Uid) == os.Geteuid() && st.Mode&0o200 == 0 || unix.Access(path, unix.W_OK) != nil {
		return fmt.Errorf("%s is read-only", path)
	}
	return nil
}
