package mount

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"kelp/internal/sys/subpath"
)

// Origin is where a file really is, whatever bind mounts lead to it.
type Origin struct {
	Device [2]int `json:"device"`
	// Path starts at the root of the file system.
	Path string `json:"path"`
}

// Within reports whether o is dir or lies below it.
func (o Origin) Within(dir Origin) bool {
	_, ok := o.Rel(dir)
	return ok
}

// Rel returns the path of o from dir, which is "." for dir itself, if o is within dir.
func (o Origin) Rel(dir Origin) (rel string, ok bool) {
	rel, ok = subpath.Rel(o.Path, dir.Path)
	return rel, ok && o.Device == dir.Device
}

// Shown is the origin of what a mount shows at its mount point.
func Shown(m *mountinfo.Info) Origin {
	return Origin{[2]int{m.Major, m.Minor}, strings.TrimSuffix(m.Root, "//deleted")}
}

// Table is the mounts of a namespace.
type Table []*mountinfo.Info

// ReadTable returns the calling thread's mounts.
func ReadTable() (Table, error) { return mountinfo.GetMounts(nil) }

// Locate returns the origin of the file at path.
func (t Table) Locate(path string) (Origin, error) {
	origin, _, err := t.LocateMount(path)
	return origin, err
}

// LocateMount is Locate, and also returns the mount by which path reaches the file.
func (t Table) LocateMount(path string) (Origin, *mountinfo.Info, error) {
	path, err := filepath.EvalSymlinks(path)
	if err != nil {
		return Origin{}, nil, err
	}
	id, err := idOf(path)
	if err != nil {
		return Origin{}, nil, err
	}
	if i := slices.IndexFunc(t, func(m *mountinfo.Info) bool { return m.ID == id }); i >= 0 {
		if rest, ok := subpath.Rel(path, t[i].Mountpoint); ok {
			origin := Shown(t[i])
			origin.Path = filepath.Join(origin.Path, rest)
			return origin, t[i], nil
		}
	}
	return Origin{}, nil, fmt.Errorf("the mount of %s is not in the table of mounts", path)
}

// idOf returns the ID of the mount that path leads to. statx has it only from
// Linux 5.8.
func idOf(path string) (id int, err error) {
	fd, err := unix.Open(path, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, &os.PathError{Op: "open", Path: path, Err: err}
	}
	defer unix.Close(fd)
	info, err := os.ReadFile(fmt.Sprint("/proc/thread-self/fdinfo/", fd))
	if err == nil {
		_, rest, _ := strings.Cut(string(info), "mnt_id:")
		_, err = fmt.Sscan(rest, &id)
	}
	return id, err
}
