package atomicfile

import (
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// partial starts the name of a stream's file before it is renamed.
const partial = ".kelp-partial-"

// Stream is Write for what fill writes. Where the file system allows it, the
// file has no name until it is whole. What a crash leaves behind all the same,
// the next Stream into that folder removes.
func Stream(path string, mode fs.FileMode, fill func(io.Writer) error) error {
	dir := filepath.Dir(path)
	removeAbandoned(dir)
	temp := filepath.Join(dir, partial+rand.Text()[:8])
	f, err := os.OpenFile(dir, os.O_WRONLY|unix.O_TMPFILE, mode)
	unnamed := err == nil
	if !unnamed {
		if f, err = os.OpenFile(temp, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode); err != nil {
			return &fs.PathError{Op: "write in", Path: dir, Err: errors.Unwrap(err)}
		}
	}
	// Open until it is renamed, for the lock. Sync reports what Close would.
	defer f.Close()
	_ = unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB) // Without locks, nothing is taken for abandoned.
	if err = fill(f); err == nil {
		err = errors.Join(f.Chmod(mode), f.Sync())
	}
	if err == nil && unnamed {
		err = os.NewSyscallError("link", unix.Linkat(unix.AT_FDCWD, "/proc/self/fd/"+strconv.Itoa(int(f.Fd())), unix.AT_FDCWD, temp, unix.AT_SYMLINK_FOLLOW))
	}
	if err == nil {
		err = os.Rename(temp, path)
	}
	if err != nil {
		_ = os.Remove(temp)
		return err
	}
	return SyncDir(dir)
}

// removeAbandoned removes the partial files in dir that no stream holds, as far
// as it can.
func removeAbandoned(dir string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), partial) || !entry.Type().IsRegular() {
			continue
		}
		f, err := os.OpenFile(filepath.Join(dir, entry.Name()), os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
		if err != nil {
			continue
		}
		if unix.Flock(int(f.Fd()), unix.LOCK_SH|unix.LOCK_NB) == nil {
			_ = os.Remove(f.Name())
		}
		f.Close()
	}
}
