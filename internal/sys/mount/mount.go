// Package mount makes mounts as the root of a user namespace, creating their
// mount points as needed.
package mount

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// New mounts a new file system of the given type.
func New(fstype, target string, flags uintptr, options string) error {
	if err := os.MkdirAll(target, 0o755); err != nil {
		return err
	}
	if err := unix.Mount(fstype, target, fstype, flags, options); err != nil {
		return fmt.Errorf("mount %s on %s: %w", fstype, target, err)
	}
	return nil
}

// Bind shows source, a folder or a file, at target, with all mounts below it.
func Bind(source, target string) error {
	info, err := os.Stat(source)
	if err != nil {
		return err
	}
	if err := makePoint(target, info.IsDir()); err != nil {
		return err
	}
	if err := unix.Mount(source, target, "", unix.MS_BIND|unix.MS_REC, ""); err != nil {
		return fmt.Errorf("bind %s to %s: %w", source, target, err)
	}
	return nil
}

// BindReadOnly is Bind, then ReadOnly.
func BindReadOnly(source, target string) error {
	if err := Bind(source, target); err != nil {
		return err
	}
	return ReadOnly(target)
}

func makePoint(path string, dir bool) error {
	if dir {
		return os.MkdirAll(path, 0o755)
	}
	if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return os.WriteFile(path, nil, 0o644)
}

// ReadOnly makes the mount at target read-only, and all mounts below it.
func ReadOnly(target string) error {
	err := unix.MountSetattr(unix.AT_FDCWD, target, unix.AT_RECURSIVE, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY})
	if errors.Is(err, unix.ENOSYS) {
		err = remountReadOnly(target)
	}
	if err != nil {
		return fmt.Errorf("make %s read-only: %w", target, err)
	}
	return nil
}

// remountReadOnly is ReadOnly for kernels before 5.12.
func remountReadOnly(target string) error {
	points, err := Below(target)
	if err != nil {
		return err
	}
	for _, point := range points {
		var st unix.Statfs_t
		if err := unix.Statfs(point, &st); errors.Is(err, unix.ENOENT) {
			continue // Covered by a later mount.
		} else if err != nil {
			return err
		}
		// The kernel refuses a remount that would drop a locked flag. These
		// three have the same values in statfs and in mount.
		keep := uintptr(st.Flags) & (unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC)
		if err := unix.Mount("", point, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY|keep, ""); err != nil {
			return err
		}
	}
	return nil
}

// Below lists the calling thread's mount points at and below dir.
func Below(dir string) ([]string, error) {
	dir, err := filepath.EvalSymlinks(dir)
	if err != nil {
		return nil, err
	}
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(dir))
	var points []string
	for _, m := range mounts {
		points = append(points, m.Mountpoint)
	}
	return points, err
}

// Propagation sets the propagation type of the mount at target.
func Propagation(target string, flags uintptr) error {
	if err := unix.Mount("", target, "", flags, ""); err != nil {
		return fmt.Errorf("set the propagation of %s: %w", target, err)
	}
	return nil
}

// Kernel mounts proc or sysfs. A user namespace may mount them only with the
// flags of the instance that it already sees, at model.
func Kernel(fstype, target, model string) error {
	var st unix.Statfs_t
	if err := unix.Statfs(model, &st); err != nil {
		return fmt.Errorf("inspect %s: %w", model, err)
	}
	flags := uintptr(unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC) |
		uintptr(st.Flags)&(unix.MS_RDONLY|unix.MS_NOATIME|unix.MS_NODIRATIME)
	if st.Flags&(unix.ST_RELATIME|unix.ST_NOATIME) == 0 {
		flags |= unix.MS_STRICTATIME
	}
	return New(fstype, target, flags, "")
}
