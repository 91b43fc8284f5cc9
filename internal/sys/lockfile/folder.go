package lockfile

import (
	"os"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// Pin marks a folder as in use on this host, which Held reports, until the file
// is closed. Unlike a lock in the folder, the mark outlasts a cleaner of old files.
func Pin(dir string) (*os.File, error) {
	f, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	if err := unix.FcntlFlock(f.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_RDLCK}); err != nil {
		f.Close()
		return nil, &os.PathError{Op: "lock", Path: dir, Err: err}
	}
	return f, nil
}

// Local reports whether other hosts may share dir and yet not see its locks.
func Local(dir string) bool {
	var st unix.Stat_t
	if unix.Stat(dir, &st) != nil {
		return false
	}
	mounts, _ := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) {
		found := m.Major == int(unix.Major(st.Dev)) && m.Minor == int(unix.Minor(st.Dev))
		return !found, found
	})
	return len(mounts) > 0 && keepsLocksLocal(mounts[0].FSType, mounts[0].VFSOptions)
}

var (
	// localOptions are how NFS, Lustre, SMB and the cluster file systems say so.
	localOptions = []string{"nolock", "local_lock=all", "local_lock=posix", "localflock", "localflocks", "nobrl"}
	// undeclared file systems leave it to a setting that no mount option shows.
	undeclared = []string{"fuse", "virtiofs", "9p", "vboxsf", "beegfs"}
)

func keepsLocksLocal(fsType, options string) bool {
	kind, _, _ := strings.Cut(fsType, ".")
	return slices.Contains(undeclared, kind) ||
		slices.ContainsFunc(strings.Split(options, ","), func(option string) bool { return slices.Contains(localOptions, option) })
}
