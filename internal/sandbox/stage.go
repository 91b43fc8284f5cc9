package sandbox

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"kelp/internal/config"
	"kelp/internal/layout"
	"kelp/internal/mount"
)

// StagedMount is where the node finds the user's mount with this index. Init
// binds it to its place after the host's root is gone, when no link on the way
// can lead outside.
func StagedMount(index int) string { return "/kelp/mounts/" + strconv.Itoa(index) }

// stage gives the calling thread a mount namespace with the node's root, as
// far as it comes from the host, at spec.Stage.
func stage(spec Spec) error {
	in := func(path string) string { return filepath.Join(spec.Stage, path) }
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return fmt.Errorf("create a mount namespace: %w", err)
	}
	// A later mount of the host's would arrive writable below a read-only one.
	if err := mount.Propagation("/", unix.MS_PRIVATE|unix.MS_REC); err != nil {
		return err
	}
	if err := mount.New("tmpfs", spec.Stage, 0, "mode=0755"); err != nil {
		return err
	}
	// A mount of the user's home must not copy the stage along.
	if err := mount.Propagation(spec.Stage, unix.MS_UNBINDABLE); err != nil {
		return err
	}
	if err := mount.New("tmpfs", in(layout.Sockets), unix.MS_NOEXEC, "mode=0700,size=1m"); err != nil {
		return err
	}
	if err := mount.Bind(spec.Data, in(layout.Var)); err != nil {
		return err
	}
	if err := mount.BindReadOnly(spec.Payload, in(layout.Payload)); err != nil {
		return err
	}
	for i, m := range spec.Mounts {
		if err := stageMount(m, in(StagedMount(i)), spec.Hide); err != nil {
			return fmt.Errorf("mount %s: %w", m.Host, err)
		}
	}
	return mount.Propagation(spec.Stage, unix.MS_PRIVATE)
}

func stageMount(m config.Mount, target, hide string) error {
	if err := mount.Bind(m.Host, target); err != nil {
		return err
	}
	if err := mask(m.Host, target, hide); err != nil {
		return err
	}
	if m.ReadOnly {
		return mount.ReadOnly(target)
	}
	return guardCgroups(target)
}

// guardCgroups makes the host's cgroups at and below target read-only. Those of
// the keeper, and of the user's other programs, are the user's to write to.
func guardCgroups(target string) error {
	points, err := mount.Below(target)
	for _, point := range points {
		var st unix.Statfs_t
		if unix.Statfs(point, &st) == nil && st.Type == unix.CGROUP2_SUPER_MAGIC {
			err = errors.Join(err, mount.ReadOnly(point))
		}
	}
	return err
}

// mask covers the folder hide in target, a bind mount of source.
func mask(source, target, hide string) error {
	rel, ok := pathBelow(source, hide)
	if !ok {
		return nil
	}
	// A mount point cannot be renamed. So the node cannot move the folder
	// aside, by one of its parents, and put its own in its place.
	for _, parent := range parents(rel) {
		if err := mount.Bind(filepath.Join(target, parent), filepath.Join(target, parent)); err != nil {
			return err
		}
	}
	return mount.New("tmpfs", filepath.Join(target, rel), unix.MS_RDONLY, "mode=0555,size=4k")
}

// pathBelow returns path relative to dir, if it is dir or lies below it. It
// compares files, not names, since links and bind mounts give a folder many.
func pathBelow(dir, path string) (rel string, ok bool) {
	top, err := os.Stat(dir)
	if err != nil {
		return "", false
	}
	if path, err = filepath.EvalSymlinks(path); err != nil {
		return "", false
	}
	for p := path; ; p = filepath.Dir(p) {
		if info, err := os.Stat(p); err == nil && os.SameFile(info, top) {
			rel, err = filepath.Rel(p, path)
			return rel, err == nil
		}
		if p == "/" {
			return "", false
		}
	}
}

// parents lists the folders above rel, outermost first.
func parents(rel string) []string {
	if dir := filepath.Dir(rel); dir != "." {
		return append(parents(dir), dir)
	}
	return nil
}

// CheckMount refuses a mount that the user cannot reach, or that lies in hide.
func CheckMount(m config.Mount, hide string) error {
	if _, err := os.Stat(m.Host); err != nil {
		return fmt.Errorf("mount %s: %w", m.Host, err)
	}
	if _, inside := pathBelow(hide, m.Host); inside {
		return fmt.Errorf("mount %s: it is part of kelp's own state in %s, which the node must not see", m.Host, hide)
	}
	return nil
}
