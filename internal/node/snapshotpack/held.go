package snapshotpack

import (
	"io/fs"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/owners"
	"kelp/internal/contract/snapshot"
)

// VolumesWithData returns the claims in a node's data folder, and the hostPath
// folders that have a file, by the paths that pods use. mountPoints are no data.
func VolumesWithData(data string, mountPoints []string) (volumes []string, _ error) {
	last := ""
	err := walkVolumes(data, nil, func(file string, f owners.File) error {
		kind, volume := f.Stat.Mode&unix.S_IFMT, snapshot.VolumeOf(file)
		isData := kind != unix.S_IFDIR && kind != unix.S_IFSOCK && !snapshot.MadeByNode(file, f.Stat.Size == 0 || kind == unix.S_IFLNK) &&
			!slices.Contains(mountPoints, podPath(file))
		if volume != last && (isData || path.Dir(file) == nodefs.Volumes) {
			volumes, last = append(volumes, podPath(volume)), volume
		}
		if volume == last {
			return fs.SkipDir
		}
		return nil
	})
	return volumes, err
}

func podPath(file string) string { return strings.TrimPrefix(file, nodefs.Kept) }
