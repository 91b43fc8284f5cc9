// Package atomicfile replaces files so that a crash leaves the old content or
// the new, never a mix.
package atomicfile

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// Write replaces the file at path. The mode is set whatever the umask.
func Write(path string, data []byte, mode fs.FileMode) error {
	dir, err := os.OpenRoot(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer dir.Close()
	return WriteIn(dir, filepath.Base(path), data, mode)
}

// WriteIn is Write for a file in a folder whose links are not trusted.
func WriteIn(root *os.Root, name string, data []byte, mode fs.FileMode) error {
	temp := filepath.Join(filepath.Dir(name), "."+filepath.Base(name)+"."+rand.Text()[:8])
	f, err := root.OpenFile(temp, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return err
	}
	_, err = f.Write(data)
	if err = errors.Join(err, f.Chmod(mode), f.Sync(), f.Close()); err == nil {
		err = root.Rename(temp, name)
	}
	if err != nil {
		_ = root.Remove(temp)
		return err
	}
	return syncOpened(root.Open(filepath.Dir(name)))
}

// RemoveIn removes a file, for good when it returns.
func RemoveIn(root *os.Root, name string) error {
	if err := root.Remove(name); err != nil {
		return err
	}
	return syncOpened(root.Open(filepath.Dir(name)))
}

// SyncDir makes the renames and removals in a folder outlast a power cut.
func SyncDir(path string) error { return syncOpened(os.Open(path)) }

func syncOpened(dir *os.File, err error) error {
	if err != nil {
		return err
	}
	defer dir.Close()
	// Some network file systems cannot sync a folder; its changes stand there too.
	if err := dir.Sync(); !errors.Is(err, syscall.EINVAL) && !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	return nil
}

// Rename is os.Rename, on disk when it returns.
func Rename(from, to string) error {
	if err := os.Rename(from, to); err != nil {
		return err
	}
	return errors.Join(SyncDir(filepath.Dir(to)), SyncDir(filepath.Dir(from)))
}

// MkdirAll is os.MkdirAll, on disk when it returns.
func MkdirAll(path string, mode fs.FileMode) error {
	var parents []string
	for dir := path; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Stat(dir); err == nil {
			break
		}
		parents = append(parents, filepath.Dir(dir))
	}
	if err := os.MkdirAll(path, mode); err != nil {
		return err
	}
	for _, dir := range parents {
		// A folder that may be written to and not read cannot be synced.
		if err := SyncDir(dir); err != nil && !errors.Is(err, fs.ErrPermission) {
			return err
		}
	}
	return nil
}
