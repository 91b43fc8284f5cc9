package boot

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/sys/mount"
	"kelp/internal/sys/subpath"
)

// watchLateMounts looks at each mount that the host makes below a writable one
// of the user's, and takes it out of the node again if it is a new way to a
// guarded folder. The kernel brings such mounts in unasked, and masks cannot be
// there before them.
func watchLateMounts(placed map[string]bool, guarded plan.Guarded) error {
	var writable []string
	for path, isWritable := range placed {
		if isWritable {
			writable = append(writable, path)
		}
	}
	if len(writable) == 0 {
		return nil
	}
	changes, err := unix.Open("/proc/self/mountinfo", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("watch the node's mounts: %w", err)
	}
	go func() {
		for {
			if err := withdrawExposing(placed, writable, guarded); err != nil {
				fmt.Fprintln(os.Stderr, "check the host's mounts:", err)
			}
			_, _ = unix.Poll([]unix.PollFd{{Fd: int32(changes), Events: unix.POLLPRI}}, -1) // It fails only when interrupted.
		}
	}()
	return nil
}

func withdrawExposing(placed map[string]bool, writable []string, guarded plan.Guarded) error {
	table, err := mount.ReadTable()
	if err != nil {
		return err
	}
	data, err := table.Locate(nodefs.Var)
	if err != nil {
		return err
	}
	for _, m := range table {
		inside := slices.ContainsFunc(writable, func(top string) bool { return subpath.Within(m.Mountpoint, top) })
		_, asked := placed[m.Mountpoint]
		// A pod may share a mount of the node's own data.
		if !inside || mount.Shown(m).Within(data) || !exposes(table, m, asked, guarded) {
			continue
		}
		// The mounts that the node started with are locked, and had their guards then.
		if err := unix.Unmount(m.Mountpoint, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW); err == nil {
			fmt.Fprintf(os.Stderr, "the host's new mount at %s is left out, since it leads to kelp's state, your session, cgroups or a read-only mount; kelp down and kelp up show it with those guarded\n", m.Mountpoint)
		} else if !errors.Is(err, unix.EINVAL) {
			return &os.PathError{Op: "unmount", Path: m.Mountpoint, Err: err}
		}
	}
	return nil
}

// exposes reports whether m gives away a guarded folder. asked is set for a
// mount of the user's own, which may be just such a folder.
func exposes(table mount.Table, m *mountinfo.Info, asked bool, guarded plan.Guarded) bool {
	shown, writable := mount.Shown(m), strings.HasPrefix(m.Options, "rw")
	reaches := func(folder mount.Origin) bool {
		rest, _ := subpath.Rel(folder.Path, shown.Path)
		if !folder.Within(shown) || asked && folder == shown {
			return false
		}
		// A guard is a mount of its own on that path.
		_, by, err := table.LocateMount(filepath.Join(m.Mountpoint, rest))
		return err == nil && by == m
	}
	return slices.ContainsFunc(guarded.Hidden, func(folder mount.Origin) bool {
		return reaches(folder) || !asked && shown.Within(folder) && reaches(shown)
	}) ||
		writable && (slices.ContainsFunc(guarded.ReadOnly, reaches) || m.FSType == "cgroup2" && !asked)
}
