package limits

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

// The folder of a container's files, in its bundle, and what it holds.
const (
	folder = "limits"
	// v2 and v1 have the files of a cgroup of each version.
	v2, v1 = "v2/", "v1/"
	// online is the list of cores from which glibc, and so nginx, counts them.
	online = "online"
)

// Figures are what a container is shown. Its Limits are those in force, so the
// CPU limit has been rounded up.
type Figures struct {
	Limits
	CPUs CPUs
	// Held is the memory that counts towards the limit.
	Held         uint64
	User, System time.Duration
}

// v1Unlimited is how cgroup v1 says that there is no memory limit.
const v1Unlimited = 1<<63 - 4096

func number(n uint64) string { return strconv.FormatUint(n, 10) }

func limitOr(limit uint64, none string) string {
	if limit == 0 {
		return none
	}
	return number(limit)
}

func fixed(text string) func(Figures) string { return func(Figures) string { return text } }

func held(f Figures) string { return number(f.Held) }

func cpuList(f Figures) string { return f.CPUs.String() }

// contents has each file's text, without the end of its last line. There is no file
// for a limit that nothing enforces, such as cpu.weight.
var contents = map[string]func(Figures) string{
	online: cpuList,

	v2 + "cgroup.controllers":    fixed("cpuset cpu memory"),
	v2 + "cpuset.cpus.effective": cpuList,
	v2 + "cpu.max":               func(f Figures) string { return limitOr(f.Quota, "max") + " " + number(Period) },
	v2 + "cpu.stat": func(f Figures) string {
		return fmt.Sprintf("usage_usec %d\nuser_usec %d\nsystem_usec %d", (f.User + f.System).Microseconds(), f.User.Microseconds(), f.System.Microseconds())
	},
	v2 + "memory.max":     func(f Figures) string { return limitOr(f.Memory, "max") },
	v2 + "memory.high":    fixed("max"),
	v2 + "memory.current": held,
	v2 + "memory.stat":    func(f Figures) string { return "anon " + held(f) + "\nfile 0\ninactive_file 0\nactive_file 0" },
	// Swapped memory counts towards memory.max, so there is no room beyond that.
	v2 + "memory.swap.max": func(f Figures) string {
		if f.Memory == 0 {
			return "max"
		}
		return "0"
	},
	v2 + "memory.swap.current": fixed("0"),

	v1 + "cpuset.cpus":           cpuList,
	v1 + "cpu.cfs_quota_us":      func(f Figures) string { return limitOr(f.Quota, "-1") },
	v1 + "cpu.cfs_period_us":     fixed(number(Period)),
	v1 + "cpuacct.usage":         func(f Figures) string { return number(uint64(f.User + f.System)) },
	v1 + "memory.limit_in_bytes": func(f Figures) string { return number(cmp.Or(f.Memory, v1Unlimited)) },
	v1 + "memory.usage_in_bytes": held,
	v1 + "memory.stat": func(f Figures) string {
		return fmt.Sprintf("cache 0\nrss %d\nhierarchical_memory_limit %d\ntotal_cache 0\ntotal_rss %[1]d\ntotal_inactive_file 0", f.Held, cmp.Or(f.Memory, v1Unlimited))
	},
}

// create makes one of a container's files, with no limit in it yet.
func create(bundle, name string, all CPUs) error {
	path := filepath.Join(bundle, folder, name)
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return os.WriteFile(path, []byte(contents[name](Figures{CPUs: all})+"\n"), 0o644)
}

// makePoint makes a mount point among the files of cgroup v2, which are read-only in the container.
func makePoint(bundle, name string) error {
	return os.MkdirAll(filepath.Join(bundle, folder, v2, name), 0o755)
}

// CPUsOf returns the cores that a container is on now, or nil if the monitor does not choose them.
func CPUsOf(bundle string) CPUs {
	text, _ := os.ReadFile(filepath.Join(bundle, folder, online))
	return parseCPUs(string(text))
}

// Files are those that were made for one container.
type Files struct {
	dir   string
	texts map[string]string
}

// Open finds the files in a bundle. There may be none.
func Open(bundle string) *Files {
	f := &Files{dir: filepath.Join(bundle, folder), texts: map[string]string{}}
	for name := range contents {
		if text, err := os.ReadFile(filepath.Join(f.dir, name)); err == nil {
			f.texts[name] = string(text)
		}
	}
	return f
}

// Show rewrites the files whose text has changed.
func (f *Files) Show(figures Figures) (errs error) {
	for name, old := range f.texts {
		if text := contents[name](figures) + "\n"; text != old {
			if err := rewrite(filepath.Join(f.dir, name), len(old), text); err != nil {
				errs = errors.Join(errs, err)
			} else {
				f.texts[name] = text
			}
		}
	}
	return errs
}

// rewrite changes a file in place, since it may be a mount point, and Go's runtime
// keeps one open. A reader may see empty lines at the end, but never a file that
// is empty, or cut off in a number.
func rewrite(path string, oldSize int, text string) error {
	f, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	if grown := len(text) - oldSize; grown > 0 {
		if _, err := f.WriteAt([]byte(strings.Repeat("\n", grown)), int64(oldSize)); err != nil {
			return err
		}
	}
	shrunk := max(oldSize-len(text), 0)
	if _, err := f.WriteAt([]byte(text+strings.Repeat("\n", shrunk)), 0); err != nil || shrunk == 0 {
		return err
	}
	return f.Truncate(int64(len(text)))
}
