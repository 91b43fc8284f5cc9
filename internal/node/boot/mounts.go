package boot

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"

	securejoin "github.com/cyphar/filepath-securejoin"

	"kelp/internal/contract/config"
	"kelp/internal/contract/nodefs"
	"kelp/internal/sys/atomicfile"
	"kelp/internal/sys/mount"
	"kelp/internal/sys/subpath"
)

// placeMounts binds the user's mounts to their paths, outer ones first. Of two
// at one path, the later lies on top. It returns their paths, each with
// whether it is writable.
func placeMounts(mounts []config.Mount) (placed map[string]bool, err error) {
	placed = map[string]bool{}
	order := make([]int, len(mounts))
	for i := range order {
		order[i] = i
	}
	slices.SortStableFunc(order, func(a, b int) int { return len(mounts[a].Node) - len(mounts[b].Node) })
	for _, i := range order {
		m := mounts[i]
		// A link could lead it to where the node removes files, as in a claim.
		if m.Node, err = securejoin.SecureJoin("/", m.Node); err == nil && m.Node != mounts[i].Node {
			if err = m.Check(); err != nil {
				err = fmt.Errorf("its path in the node goes through a link: %w", err)
			}
		}
		if err == nil {
			err = mount.Bind(nodefs.StagedMount(i), m.Node)
		}
		if err != nil {
			return nil, fmt.Errorf("mount %s: %w", mounts[i], err)
		}
		placed[nodefs.StagedMount(i)], placed[m.Node] = !m.ReadOnly, !m.ReadOnly
	}
	return placed, nil
}

// mountPointsFile lists the files and folders that exist only to be mounted on.
// It lies under the mount at /kelp, and so goes with the root into a snapshot.
const mountPointsFile = nodefs.Kept + "/kelp/mount-points.json"

// renewMountPoints removes the empty mount points that an earlier start made and
// this one does not need, and notes those that it will make. A pod would take
// such a leftover for the mount that is gone. wanted says which are folders.
func renewMountPoints(wanted map[string]bool) error {
	var old, made []string
	if data, err := os.ReadFile(mountPointsFile); err == nil {
		_ = json.Unmarshal(data, &old) // With a damaged list, empty folders stay.
	}
	for _, path := range slices.Backward(old) {
		info, err := os.Lstat(path)
		if err != nil {
			continue
		}
		if slices.ContainsFunc(slices.Collect(maps.Keys(wanted)), func(point string) bool {
			return subpath.Within(point, path) && info.IsDir() == (point != path || wanted[point])
		}) {
			made = append(made, path)
		} else if info.IsDir() || info.Size() == 0 {
			_ = os.Remove(path) // A folder that pods have written to stays.
		}
	}
	for path := range wanted {
		for _, err := os.Lstat(path); err != nil && path != "/"; _, err = os.Lstat(path) {
			made, path = append(made, path), filepath.Dir(path)
		}
	}
	slices.Sort(made)
	if made = slices.Compact(made); slices.Equal(made, old) {
		return nil
	}
	data, _ := json.Marshal(made)
	return atomicfile.Write(mountPointsFile, data, 0o644)
}
