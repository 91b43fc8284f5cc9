package podusers

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"kelp/internal/subpath"
)

// place is where a file really is, whatever bind mounts lead to it.
type place struct {
	device [2]int
	// path starts at the root of the file system.
	path string
}

// below returns the path of p from dir, which is "." for dir itself.
func (p place) below(dir place) (rel string, ok bool) {
	rel, ok = subpath.Rel(p.path, dir.path)
	return rel, ok && p.device == dir.device
}

// mountTable is the node's mounts, by ID.
type mountTable map[uint64]*mountinfo.Info

func readMountTable() (mountTable, error) {
	all, err := mountinfo.GetMounts(nil)
	table := mountTable{}
	for _, m := range all {
		table[uint64(m.ID)] = m
	}
	return table, err
}

// locate returns the place of a file, and the mount that path reaches it by.
func (t mountTable) locate(path string) (place, *mountinfo.Info, error) {
	path, err := filepath.EvalSymlinks(path)
	if err != nil {
		return place{}, nil, err
	}
	var st unix.Statx_t
	if err := unix.Statx(unix.AT_FDCWD, path, 0, unix.STATX_MNT_ID, &st); err != nil {
		return place{}, nil, &os.PathError{Op: "statx", Path: path, Err: err}
	}
	m := t[st.Mnt_id]
	if m == nil || !subpath.Within(path, m.Mountpoint) {
		return place{}, nil, fmt.Errorf("the mount of %s is not in the node's table", path)
	}
	root := strings.TrimSuffix(m.Root, "//deleted")
	return place{[2]int{m.Major, m.Minor}, filepath.Join(root, strings.TrimPrefix(path, m.Mountpoint))}, m, nil
}
