package store

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"kelp/internal/sys/atomicfile"
)

// syncers is how many files are synced at once, so that they share the disk's flushes.
const syncers = 8

// tree is what a folder holds.
type tree struct {
	files, folders []string
	// fingerprint covers each entry's name, kind and size. It leaves out content,
	// so that it is cheap, and owners and times, which a copy of the state may change.
	fingerprint string
}

func readTree(dir string) (t tree, _ error) {
	sum := sha256.New()
	err := filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		var size int64
		if entry.IsDir() {
			t.folders = append(t.folders, path)
		} else if entry.Type().IsRegular() {
			info, err := entry.Info()
			if err != nil {
				return err
			}
			t.files, size = append(t.files, path), info.Size()
		}
		_, err = fmt.Fprintf(sum, "%s\x00%d %d\x00", path[len(dir):], uint32(entry.Type()), size)
		return err
	})
	t.fingerprint = fmt.Sprintf("%x", sum.Sum(nil))
	return t, err
}

// sync puts the tree on disk, and nothing else. containerd's own option for
// this calls syncfs, which on a shared home waits for everyone's data.
func (t tree) sync() error {
	// With all data on its way, the journal is committed once and not for each file.
	if err := each(t.files, func(path string) error {
		return withFile(path, func(f *os.File) error {
			_ = unix.SyncFileRange(int(f.Fd()), 0, 0, unix.SYNC_FILE_RANGE_WRITE) // It is only a hint.
			return nil
		})
	}); err != nil {
		return err
	}
	if err := each(t.files, SyncFile); err != nil {
		return err
	}
	return each(t.folders, atomicfile.SyncDir)
}

func each(paths []string, do func(path string) error) error {
	var workers errgroup.Group
	for first := range min(syncers, len(paths)) {
		workers.Go(func() error {
			for i := first; i < len(paths); i += syncers {
				if err := do(paths[i]); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return workers.Wait()
}

// SyncFile puts a file's content on disk.
func SyncFile(path string) error { return withFile(path, (*os.File).Sync) }

func withFile(path string, do func(*os.File) error) error {
	// Not os.Open, which spends five more calls on each file.
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if errors.Is(err, fs.ErrPermission) {
		return nil // Only a file server refuses the node's root, and it got the data when the file was closed.
	} else if err != nil {
		return &fs.PathError{Op: "open", Path: path, Err: err}
	}
	f := os.NewFile(uintptr(fd), path)
	return errors.Join(do(f), f.Close())
}
