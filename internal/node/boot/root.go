package boot

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"kelp/internal/sys/mount"
)

// devices are the host's devices that the node gets.
var devices = []string{"null", "zero", "full", "random", "urandom", "tty"}

// usableDevices adds those that the host may keep from the user, if it does not.
func usableDevices() []string {
	return append(slices.DeleteFunc([]string{"fuse", "net/tun"}, func(name string) bool {
		return unix.Access("/dev/"+name, unix.R_OK|unix.W_OK) != nil
	}), devices...)
}

// enterRoot adds the kernel's file systems to the staged root, and makes it the
// only root of this mount namespace.
func enterRoot() error {
	root, err := unix.Getwd()
	if err != nil {
		return err
	}
	// pivot_root refuses a locked mount. The top of a new bind mount is not
	// locked, and all below it still is.
	if err := mount.Bind(root, root); err != nil {
		return err
	}
	if err := os.Chdir(root); err != nil {
		return err
	}
	// The kernel allows a new proc or sysfs only while an old one is in sight.
	if err := mount.Kernel("proc", "proc", "/proc"); err != nil {
		return err
	}
	if err := mount.Kernel("sysfs", "sys", "/sys"); err != nil {
		return err
	}
	const plain = unix.MS_NOSUID | unix.MS_NODEV
	for _, m := range []struct {
		fstype, target string
		flags          uintptr
		options        string
	}{
		// The kubelet and runc want a cgroup mount even where they can change nothing.
		{"cgroup2", "sys/fs/cgroup", plain | unix.MS_NOEXEC | unix.MS_RDONLY, ""},
		{"tmpfs", "run", plain, "mode=0755"},
		{"tmpfs", "tmp", plain, "mode=1777"},
		{"tmpfs", "dev", unix.MS_NOSUID, "mode=0755"},
		{"tmpfs", "dev/shm", plain, "mode=1777"},
		{"devpts", "dev/pts", unix.MS_NOSUID | unix.MS_NOEXEC, "newinstance,ptmxmode=0666,mode=0620"},
	} {
		if err := mount.New(m.fstype, m.target, m.flags, m.options); err != nil {
			return err
		}
	}
	for _, name := range usableDevices() {
		if err := mount.Bind(filepath.Join("/dev", name), filepath.Join("dev", name)); err != nil {
			return err
		}
	}
	return pivot()
}

// pivot makes the working folder the root, and lets go of the old one.
func pivot() error {
	if err := unix.PivotRoot(".", "."); err != nil {
		return fmt.Errorf("pivot_root: %w", err)
	}
	if err := unix.Unmount(".", unix.MNT_DETACH); err != nil {
		return fmt.Errorf("detach the old root: %w", err)
	}
	return os.Chdir("/")
}
