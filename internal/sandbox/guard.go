package sandbox

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"kelp/internal/config"
	"kelp/internal/mount"
)

// guard protects what a staged mount at target must not give away, wherever it
// shows there: links and bind mounts give a folder many paths.
func guard(m config.Mount, target string, spec Spec) error {
	for _, hidden := range spec.Hide {
		err := eachPlace(hidden, target, func(place string) error {
			return mount.New("tmpfs", place, unix.MS_RDONLY, "mode=0555,size=4k")
		})
		if err != nil {
			return err
		}
	}
	if m.ReadOnly {
		return mount.ReadOnly(target)
	}
	for _, other := range spec.Mounts {
		if other.ReadOnly {
			if err := eachPlace(other.Host, target, func(place string) error { return mount.BindReadOnly(place, place) }); err != nil {
				return err
			}
		}
	}
	return guardCgroups(target)
}

// eachPlace has cover mount something on each place below target that is path.
func eachPlace(path, target string, cover func(place string) error) error {
	places, err := mount.Places(path, target)
	if err != nil {
		return err
	}
	for _, rel := range places {
		if rel == "." {
			continue // The user has asked for just this.
		}
		// A mount point cannot be renamed. So the node cannot move the place
		// aside, by one of its parents, and put its own there.
		for _, parent := range parents(rel) {
			if err := mount.Bind(filepath.Join(target, parent), filepath.Join(target, parent)); err != nil {
				return err
			}
		}
		if err := cover(filepath.Join(target, rel)); err != nil {
			return err
		}
	}
	return nil
}

// parents lists the folders above rel, outermost first.
func parents(rel string) []string {
	if dir := filepath.Dir(rel); dir != "." {
		return append(parents(dir), dir)
	}
	return nil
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

// CheckMounts refuses a mount that the user cannot reach, that lies in the
// state folder, or that the node could have pointed elsewhere in its last run.
func CheckMounts(mounts []config.Mount, state string) error {
	for _, m := range mounts {
		if _, err := os.Stat(m.Host); err != nil {
			return fmt.Errorf("mount %s: %w", m.Host, err)
		}
		if isWithin(m.Host, state) {
			return fmt.Errorf("mount %s: it is part of kelp's own state in %s, which the node must not see", m.Host, state)
		}
		for _, link := range linksIn(m.Host) {
			if i := slices.IndexFunc(mounts, func(w config.Mount) bool { return !w.ReadOnly && isWithin(filepath.Dir(link), w.Host) }); i >= 0 {
				return fmt.Errorf("mount %s: it goes through the link %s, which a pod can change through the mount of %s; name the folder that you mean", m.Host, link, mounts[i].Host)
			}
		}
	}
	return nil
}

// linksIn lists the symbolic links that opening path follows. The path must
// open, so that there are few.
func linksIn(path string) []string {
	var links []string
	dir := "/"
	for todo := strings.Split(path, "/"); len(todo) > 0 && len(links) < 256; {
		next := filepath.Join(dir, todo[0])
		todo = todo[1:]
		target, err := os.Readlink(next)
		if err != nil {
			dir = next
			continue
		}
		links, todo = append(links, next), append(strings.Split(target, "/"), todo...)
		if filepath.IsAbs(target) {
			dir = "/"
		}
	}
	return links
}

// isWithin reports whether path is dir or lies below it, by files and not by names.
func isWithin(path, dir string) bool {
	top, err := os.Stat(dir)
	if err != nil {
		return false
	}
	if path, err = filepath.EvalSymlinks(path); err != nil {
		return false
	}
	for ; ; path = filepath.Dir(path) {
		if info, err := os.Stat(path); err == nil && os.SameFile(info, top) {
			return true
		} else if path == "/" {
			return false
		}
	}
}
