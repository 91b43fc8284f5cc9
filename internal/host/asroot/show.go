package asroot

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"kelp/internal/sys/mount"
	"kelp/internal/sys/subpath"
)

// A hiddenPath lies below a folder that the account may not pass through.
type hiddenPath struct{ path, closed string }

// show lets the account reach paths that lie below a private folder, such as /root.
// In a new mount namespace of the calling thread, an empty folder takes the place of
// the private one, and has only those paths. Their own modes still hold.
func (a Account) show(paths []string) error {
	var hidden []hiddenPath
	for _, path := range slices.Sorted(slices.Values(paths)) {
		// A path inside another comes with that one.
		inside := slices.ContainsFunc(hidden, func(h hiddenPath) bool { return subpath.Within(path, h.path) })
		if closed := a.closedAbove(path); closed != "" && !inside {
			hidden = append(hidden, hiddenPath{path, closed})
		}
	}
	if len(hidden) == 0 {
		return nil
	}
	if err := unix.Unshare(unix.CLONE_NEWNS); errors.Is(err, unix.EPERM) {
		return nil // As in a container. The account then says which path it cannot reach.
	} else if err != nil {
		return os.NewSyscallError("unshare", err)
	}
	unix.Umask(0o022)
	errs := []error{mount.Propagation("/", unix.MS_SLAVE|unix.MS_REC)}
	sources := map[string]int{}
	for _, h := range hidden {
		// A pod may have put a link on the way. The account reports such a path as missing.
		if fd, err := unix.Openat2(unix.AT_FDCWD, h.path, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS}); err == nil {
			defer unix.Close(fd)
			sources[h.path] = fd
		}
	}
	covered := map[string]bool{}
	for _, h := range hidden {
		if fd, ok := sources[h.path]; ok && errors.Join(errs...) == nil {
			if !covered[h.closed] {
				covered[h.closed] = true
				errs = append(errs, mount.New("tmpfs", h.closed, unix.MS_NOSUID|unix.MS_NODEV, "mode=0755,size=1m"))
			}
			errs = append(errs, mount.Bind(fmt.Sprint("/proc/thread-self/fd/", fd), h.path))
		}
	}
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("show your files to the account %s: %w", Name, err)
	}
	return nil
}

// closedAbove returns the topmost folder above path that the account may not pass through, or "".
func (a Account) closedAbove(path string) (closed string) {
	for dir := filepath.Dir(path); dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		var st unix.Stat_t
		if unix.Lstat(dir, &st) == nil && st.Mode&unix.S_IXOTH == 0 && int(st.Uid) != a.UID {
			closed = dir
		}
	}
	return closed
}
