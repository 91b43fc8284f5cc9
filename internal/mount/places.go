package mount

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/moby/sys/mountinfo"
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
		inHolder, ok := below(holder.Mountpoint, path)
		if !ok {
			continue
		}
		for _, m := range mounts {
			point, underDir := below(dir, m.Mountpoint)
			rest, holds := below(m.Root, filepath.Join(holder.Root, inHolder))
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

func below(dir, path string) (rel string, ok bool) {
	rel, err := filepath.Rel(dir, path)
	return rel, err == nil && filepath.IsLocal(rel)
}
