package sandbox

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/config"
	"kelp/internal/contract/plan"
	"kelp/internal/sys/mount"
	"kelp/internal/sys/subpath"
)

// guard protects what a staged mount at target must not give away, wherever it
// shows there: links and bind mounts give a folder many paths.
func guard(m config.Mount, target string, spec Spec) error {
	// Each login may bring a new folder of the session's there, which has no mask.
	if err := eachPlace("/run/user", target, func(place string) error { return bindFixed(place, place) }); err != nil {
		return err
	}
	if m.ReadOnly || sameFile(target, "/run/user") {
		if err := fix(target); err != nil {
			return err
		}
	}
	for _, hidden := range spec.Hide {
		if err := eachPlace(hidden, target, mask); err != nil {
			return err
		}
		if err := maskParts(hidden, target); err != nil {
			return err
		}
	}
	if m.ReadOnly {
		return mount.ReadOnly(target)
	}
	for _, other := range spec.Mounts {
		if other.ReadOnly {
			if err := eachPlace(other.Host, target, func(place string) error { return bindReadOnly(place, place) }); err != nil {
				return err
			}
		}
	}
	return guardCgroups(target)
}

// mask covers a folder or a file with an empty one.
func mask(place string) error {
	if info, err := os.Stat(place); err == nil && !info.IsDir() {
		return bindReadOnly(os.DevNull, place)
	}
	return mount.New("tmpfs", place, unix.MS_RDONLY, "mode=0555,size=4k")
}

// maskParts masks the host's bind mounts below target that lead into the hidden
// folder, and so past its own mask.
func maskParts(hidden, target string) error {
	table, err := mount.ReadTable()
	if err != nil {
		return err
	}
	shown, top, err := table.LocateMount(target)
	if err != nil {
		return err
	}
	folder, err := table.Locate(hidden)
	if err != nil || shown.Within(folder) {
		return nil // There is nothing to give away, or the user has asked for just this.
	}
	for _, m := range table {
		if !subpath.Within(m.Mountpoint, top.Mountpoint) || !mount.Shown(m).Within(folder) {
			continue
		}
		// The table has covered mounts too.
		if _, by, err := table.LocateMount(m.Mountpoint); err == nil && by == m {
			if err := mask(m.Mountpoint); err != nil {
				return err
			}
		}
	}
	return nil
}

func locateGuarded(spec Spec) (g plan.Guarded, err error) {
	if !slices.ContainsFunc(spec.Mounts, func(m config.Mount) bool { return !m.ReadOnly }) {
		return g, nil
	}
	table, err := mount.ReadTable()
	// One that cannot be found has nothing to give away.
	add := func(origins *[]mount.Origin, path string) {
		if origin, err := table.Locate(path); err == nil {
			*origins = append(*origins, origin)
		}
	}
	for _, hidden := range spec.Hide {
		add(&g.Hidden, hidden)
	}
	for _, m := range spec.Mounts {
		if m.ReadOnly {
			add(&g.ReadOnly, m.Host)
		}
	}
	return g, err
}

func sameFile(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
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
			err = errors.Join(err, fix(point), mount.ReadOnly(point))
		}
	}
	return err
}

// CheckMounts refuses a mount that the user cannot reach, that lies in the
// state folder, or that the node could have pointed elsewhere in its last run.
func CheckMounts(mounts []config.Mount, state string) error {
	for _, m := range mounts {
		if err := checkMount(m, mounts, state); err != nil {
			return &MountError{m, err}
		}
	}
	return nil
}

// MountError is the error of CheckMounts.
type MountError struct {
	Mount config.Mount
	Err   error
}

func (e *MountError) Error() string { return fmt.Sprintf("mount %s: %v", e.Mount.Host, e.Err) }
func (e *MountError) Unwrap() error { return e.Err }

func checkMount(m config.Mount, mounts []config.Mount, state string) error {
	if _, err := os.Stat(m.Host); err != nil {
		return err
	}
	if isWithin(m.Host, state) || originatesIn(m.Host, state) {
		return fmt.Errorf("it is part of kelp's own state in %s, which the node must not see", state)
	}
	for _, link := range linksIn(m.Host) {
		if i := slices.IndexFunc(mounts, func(w config.Mount) bool { return !w.ReadOnly && isWithin(filepath.Dir(link), w.Host) }); i >= 0 {
			return fmt.Errorf("it goes through the link %s, which a pod can change through the mount of %s; name the folder that you mean", link, mounts[i].Host)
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

// originatesIn reports whether path shows a part of dir, as a bind mount can.
func originatesIn(path, dir string) bool {
	table, tableErr := mount.ReadTable()
	origin, originErr := table.Locate(path)
	top, topErr := table.Locate(dir)
	return errors.Join(tableErr, originErr, topErr) == nil && origin.Within(top)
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
