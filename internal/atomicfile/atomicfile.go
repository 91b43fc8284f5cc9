// Package atomicfile replaces files so that a crash leaves the old content or
// the new, never a mix.
package atomicfile

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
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

// SyncDir makes the renames and removals in a folder outlast a power cut.
func SyncDir(path string) error { return syncOpened(os.Open(path)) }

func syncOpened(dir *os.File, err error) error {
	if err != nil {
		return err
	}
	// Some network file systems cannot sync a folder; its changes stand there too.
	_ = dir.Sync()
	return dir.Close()
}
