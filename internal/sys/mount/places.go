package mount

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/moby/sys/mountinfo"

	"kelp/internal/sys/subpath"
)

// Places lists where the file at path shows at or below the mount point dir,
// relative to dir, in the calling thread's mount namespace.
func Places(path, dir string) ([]string, error) {
	file, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) {
		return nil, nil
	}
	path, pathErr := filepath.EvalSymlinks(path)
	dir, dirErr := filepath.EvalSymlinks(dir)
	mounts, mountsErr := mountinfo.GetMounts(nil)
	if err := errors.Join(err, pathErr, dirErr, mountsErr); err != nil {
		return nil, err
	}
	var places []string
	// The table has covered mounts too, so each guess is checked against the file.
	for _, holder := range mounts {
		inHolder, ok := subpath.Rel(path, holder.Mountpoint)
		if !ok {
			continue
		}
		for _, m := range mounts {
			point, underDir := subpath.Rel(m.Mountpoint, dir)
			rest, holds := subpath.Rel(filepath.Join(holder.Root, inHolder), filepath.Clean(m.Root))
			if !underDir || !holds || m.Major != holder.Major || m.Minor != holder.Minor {
				continue
			}
			if found, err := os.Lstat(filepath.Join(dir, point, rest)); err == nil && os.SameFile(found, file) {
				places = append(places, filepath.Join(point, rest))
			}
		}
	}
	slices.Sort(places)
	return slices.Compact(places), nil
}
