package fakeowner

import (
	"errors"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"kelp/internal/node/runtime/intercept"
)

// A request is a call with its form.
type request struct {
	intercept.Call
	form
}

// A place is a path as a thread means it. An empty path is the descriptor's own file.
type place struct {
	thread int
	dir    int32
	path   string
}

func (r request) place() (p place, err error) {
	p = place{thread: r.Thread, dir: unix.AT_FDCWD}
	if r.dir != none {
		p.dir = int32(r.Args[r.dir])
	}
	if r.path != none && r.Args[r.path] != 0 {
		p.path, err = r.ReadText(r.Args[r.path])
	}
	return p, err
}

func (r request) has(flag uint64) bool { return r.flags != none && r.Args[r.flags]&flag != 0 }

// file opens the file that a call is about.
func (r request) file() (file, error) {
	p, err := r.place()
	if err != nil {
		return file{}, err
	} else if p.path == "" && r.path != none && r.Args[r.path] != 0 && !r.has(unix.AT_EMPTY_PATH) {
		return file{}, unix.ENOENT
	}
	return p.open(!r.noFollow && !r.has(unix.AT_SYMLINK_NOFOLLOW))
}

func (p place) proc(name string) string { return "/proc/" + strconv.Itoa(p.thread) + "/" + name }

// open opens the file without leaving the thread's root.
func (p place) open(follow bool) (file, error) {
	p = p.withoutProcSelf(follow)
	start := p.proc("cwd")
	if p.dir != unix.AT_FDCWD {
		start = p.proc("fd/" + strconv.Itoa(int(p.dir)))
	}
	if p.path == "" {
		return newFile(unix.Open(start, unix.O_PATH|unix.O_CLOEXEC, 0))
	}
	if !strings.HasPrefix(p.path, "/") {
		f, err := openBelow(start, p.path, follow, unix.RESOLVE_BENEATH)
		if !errors.Is(err, unix.EXDEV) {
			return f, err
		}
		// The path leads upward or through an absolute link, so it must be walked from the root.
		dir, dirErr := os.Readlink(start)
		root, rootErr := os.Readlink(p.proc("root"))
		if err := errors.Join(dirErr, rootErr); err != nil {
			return file{}, err
		}
		p.path = strings.TrimPrefix(dir, root) + "/" + p.path
	}
	return openBelow(p.proc("root"), p.path, follow, unix.RESOLVE_IN_ROOT)
}

// withoutProcSelf rewrites a path through one of the thread's descriptors, since
// /proc/self is another process here.
func (p place) withoutProcSelf(follow bool) place {
	for _, prefix := range []string{"/proc/self/fd/", "/proc/thread-self/fd/", "/dev/fd/"} {
		if rest, ok := strings.CutPrefix(p.path, prefix); ok {
			number, below, deeper := strings.Cut(rest, "/")
			if fd, err := strconv.ParseInt(number, 10, 32); err == nil && (follow || deeper) {
				return place{p.thread, int32(fd), strings.TrimLeft(below, "/")}
			}
		}
	}
	return p
}

func openBelow(dir, path string, follow bool, resolve uint64) (file, error) {
	start, err := unix.Open(dir, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return file{}, err
	}
	defer unix.Close(start)
	how := unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: resolve | unix.RESOLVE_NO_MAGICLINKS}
	if !follow {
		how.Flags |= unix.O_NOFOLLOW
	}
	for {
		// EAGAIN means that something was renamed or mounted meanwhile.
		if fd, err := unix.Openat2(start, path, &how); !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR) {
			return newFile(fd, err)
		}
	}
}
