package fakeowner

import (
	"errors"
	"fmt"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// A file with no note is root's. The note of a regular file or a folder is this
// extended attribute, as "UID:GID". Overlays copy it up with the file.
const attribute = "user.kelp.owner"

// Links and pipes can have no such attribute, so their access time is the note: the UID
// in seconds after firstTime, and the GID in nanoseconds. Reading a file does not change
// an access time in the future, and these are the last that every file system can store.
const (
	timeIDs   = 1 << 22
	firstTime = 1<<31 - timeIDs
)

type owner struct{ uid, gid uint32 }

// file is one that is open only as a path.
type file struct {
	fd   int
	stat unix.Stat_t
}

func newFile(fd int, err error) (file, error) {
	f := file{fd: fd}
	if err == nil {
		if err = unix.Fstat(fd, &f.stat); err != nil {
			f.close()
		}
	}
	return f, err
}

func (f file) close() { _ = unix.Close(f.fd) } // Nothing was written.

func (f file) is(kind uint32) bool { return f.stat.Mode&unix.S_IFMT == kind }

func (f file) notedInTime() bool {
	return f.is(unix.S_IFLNK) || f.is(unix.S_IFIFO) || f.is(unix.S_IFSOCK)
}

func (f file) path() string { return "/proc/self/fd/" + strconv.Itoa(f.fd) }

// owner returns false for a file that cannot have a note, such as a device or one in /proc.
func (f file) owner() (o owner, ok bool) {
	if t := f.stat.Atim; f.notedInTime() {
		if t.Sec >= firstTime && t.Sec < firstTime+timeIDs {
			o = owner{uint32(t.Sec - firstTime), uint32(t.Nsec)}
		}
		return o, true
	} else if !f.is(unix.S_IFREG) && !f.is(unix.S_IFDIR) {
		return o, false
	}
	var note [len("4294967295:4294967295")]byte
	n, err := unix.Getxattr(f.path(), attribute, note[:])
	if err == nil {
		_, err = fmt.Sscanf(string(note[:n]), "%d:%d", &o.uid, &o.gid)
	}
	return o, err == nil || errors.Is(err, unix.ENODATA)
}

func (f file) setOwner(o owner) error {
	if !f.notedInTime() {
		return unix.Setxattr(f.path(), attribute, fmt.Appendf(nil, "%d:%d", o.uid, o.gid), 0)
	} else if o.uid >= timeIDs || o.gid >= timeIDs {
		return unix.EINVAL
	}
	note := unix.Timespec{Sec: firstTime + int64(o.uid), Nsec: int64(o.gid)}
	if o == (owner{}) {
		note = f.stat.Mtim
	}
	if err := unix.UtimesNanoAt(f.fd, "", []unix.Timespec{note, {Nsec: unix.UTIME_OMIT}}, unix.AT_EMPTY_PATH); err != nil {
		return err
	}
	// Some file systems round times, and some mounts change one at each read.
	_, _ = unix.Readlinkat(f.fd, "", make([]byte, 1))
	if err := unix.Fstat(f.fd, &f.stat); err != nil {
		return err
	} else if kept, _ := f.owner(); kept != o {
		return unix.ENOTSUP
	}
	return nil
}

// Check fails unless the file system of dir can keep owners.
func Check(dir string) error {
	trial, err := os.MkdirTemp(dir, "trial-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(trial) }() // It is ours, and nearly empty.
	if err := os.Symlink(".", trial+"/link"); err != nil {
		return err
	}
	for _, path := range []string{trial, trial + "/link"} {
		f, err := newFile(unix.Open(path, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0))
		if err != nil {
			return err
		}
		defer f.close()
		if err := f.setOwner(owner{1001, 1001}); err != nil {
			return err
		}
	}
	return nil
}
