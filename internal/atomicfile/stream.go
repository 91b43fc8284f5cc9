package atomicfile

import (
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"
)

// Stream is Write for what fill writes. Where the file system allows it, the
// file has no name until it is whole, so a crash leaves no part of it behind.
func Stream(path string, mode fs.FileMode, fill func(io.Writer) error) error {
	dir := filepath.Dir(path)
	temp := filepath.Join(dir, ".partial-"+rand.Text()[:8])
	f, err := os.OpenFile(dir, os.O_WRONLY|unix.O_TMPFILE, mode)
	unnamed := err == nil
	if !unnamed {
		if f, err = os.OpenFile(temp, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode); err != nil {
			return &fs.PathError{Op: "write in", Path: dir, Err: errors.Unwrap(err)}
		}
	}
	if err = fill(f); err == nil {
		err = errors.Join(f.Chmod(mode), f.Sync())
	}
	if err == nil && unnamed {
		err = os.NewSyscallError("link", unix.Linkat(unix.AT_FDCWD, "/proc/self/fd/"+strconv.Itoa(int(f.Fd())), unix.AT_FDCWD, temp, unix.AT_SYMLINK_FOLLOW))
	}
	if err = errors.Join(err, f.Close()); err == nil {
		err = os.Rename(temp, path)
	}
	if err != nil {
		_ = os.Remove(temp)
		return err
	}
	return SyncDir(dir)
}
