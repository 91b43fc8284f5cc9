// Package idmap lets the node see and create files as the users of a pod's block do.
package idmap

import (
	"fmt"
	"os"
	"os/exec"
	"syscall"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/idblock"
	"kelp/internal/contract/nodefs"
)

// NewNamespace returns a namespace, "user" or "net", of a new user namespace
// that maps a pod's IDs to b.
func NewNamespace(b idblock.Block, kind string) (*os.File, error) {
	lines := func(m idblock.Map) (all []syscall.SysProcIDMap) {
		for _, line := range m {
			all = append(all, syscall.SysProcIDMap{ContainerID: int(line.ContainerID), HostID: int(line.HostID), Size: int(line.Size)})
		}
		return all
	}
	holder := exec.Command(nodefs.Bin + "/pause")
	holder.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:                 unix.CLONE_NEWUSER,
		UidMappings:                lines(b.UIDs()),
		GidMappings:                lines(b.GIDs()),
		GidMappingsEnableSetgroups: true,
		Pdeathsig:                  unix.SIGKILL,
	}
	if kind == "net" {
		// Only once the IDs are mapped, or its files in /proc and /sys are the host's root's.
		holder.SysProcAttr.Unshareflags = unix.CLONE_NEWNET
	}
	if err := holder.Start(); err != nil {
		return nil, fmt.Errorf("create a user namespace with the IDs %v: %w", b, err)
	}
	defer func() {
		_ = holder.Process.Kill()
		_ = holder.Wait() // It fails, since it was killed.
	}()
	return os.Open(fmt.Sprintf("/proc/%d/ns/%s", holder.Process.Pid, kind))
}

// Mapped returns a detached mount of path whose files belong to the IDs of the
// user namespace. The kernel allows that only on a file system that the node
// itself mounted: a tmpfs, and on new kernels an overlay.
func Mapped(path string, userns *os.File) (*os.File, error) {
	fd, err := unix.OpenTree(unix.AT_FDCWD, path, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_RECURSIVE)
	if err != nil {
		return nil, &os.PathError{Op: "open_tree", Path: path, Err: err}
	}
	tree := os.NewFile(uintptr(fd), path)
	if err := Map(fd, userns); err != nil {
		tree.Close()
		return nil, &os.PathError{Op: "map the IDs of", Path: path, Err: err}
	}
	return tree, nil
}

// Map gives the files of a detached mount to the IDs of the user namespace.
func Map(mount int, userns *os.File) error {
	return unix.MountSetattr(mount, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_IDMAP, Userns_fd: uint64(userns.Fd())})
}
