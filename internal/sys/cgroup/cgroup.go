// Package cgroup reads and divides the folders of cgroup v2.
package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Mount is where cgroup v2 is mounted, on the host and in the node.
const Mount = "/sys/fs/cgroup"

// The controllers behind the limits of pods.
const (
	CPU    = "cpu"
	Memory = "memory"
	PIDs   = "pids"
)

// used are the controllers that a node takes, if they are delegated.
var used = []string{CPU, "cpuset", "io", Memory, PIDs}

// Dir is the folder of a cgroup.
type Dir string

// Of returns the cgroup of a process.
func Of(pid int) (Dir, error) {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", pid))
	if err != nil {
		return "", err
	}
	for line := range strings.Lines(string(text)) {
		// A cgroup outside this namespace starts with two dots.
		if path, ok := strings.CutPrefix(line, "0::/"); ok && !strings.HasPrefix(path, "..") {
			return Dir(Mount).Sub(strings.TrimSuffix(path, "\n")), nil
		}
	}
	return "", fmt.Errorf("process %d is in no cgroup below %s", pid, Mount)
}

// Sub is the cgroup at a path below d.
func (d Dir) Sub(path string) Dir { return Dir(filepath.Join(string(d), path)) }

// Words reads one of the cgroup's files; one that is missing has no words.
func (d Dir) Words(file string) []string {
	text, _ := os.ReadFile(string(d.Sub(file)))
	return strings.Fields(string(text))
}

func (d Dir) write(file, text string) error {
	f, err := os.OpenFile(string(d.Sub(file)), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	_, err = f.WriteString(text)
	return err
}

// Add moves a process, with all its threads, into the cgroup.
func (d Dir) Add(pid int) error { return d.write("cgroup.procs", strconv.Itoa(pid)) }

// Controllers lists those of the cgroup's controllers that a node uses.
func (d Dir) Controllers() []string {
	return slices.DeleteFunc(d.Words("cgroup.controllers"), func(c string) bool { return !slices.Contains(used, c) })
}

// Split moves processes to a new cgroup below d, and then hands d's controllers
// down. The kernel allows that only once d itself holds no process.
func (d Dir) Split(leaf string, pids ...int) error {
	if err := os.Mkdir(string(d.Sub(leaf)), 0o755); err != nil {
		return err
	}
	for _, pid := range pids {
		if err := d.Sub(leaf).Add(pid); err != nil {
			return err
		}
	}
	return d.SwitchControllers("+")
}

// Prefer gives the cgroup the highest weight, a hundred times the usual one, if it has the
// cpu controller. It then gets nearly all the CPU time that it wants beside its siblings.
func (d Dir) Prefer() error {
	if err := d.write("cpu.weight", "10000"); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// SwitchControllers hands the controllers down, with the sign "+", or takes them back, with "-".
func (d Dir) SwitchControllers(sign string) error {
	for _, c := range d.Controllers() {
		// The kernel refuses cpu to a tree with a real-time process in it, for
		// one. What counts is what the children then have.
		if err := d.write("cgroup.subtree_control", sign+c); err != nil && !errors.Is(err, unix.EINVAL) {
			return err
		}
	}
	return nil
}

// Children lists the cgroups right below d.
func (d Dir) Children() []Dir {
	entries, _ := os.ReadDir(string(d))
	var children []Dir
	for _, entry := range entries {
		if entry.IsDir() {
			children = append(children, d.Sub(entry.Name()))
		}
	}
	return children
}

// Remove removes a tree of cgroups that holds no process.
func (d Dir) Remove() error {
	for _, child := range d.Children() {
		if err := child.Remove(); err != nil {
			return err
		}
	}
	if err := os.Remove(string(d)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// OfNode lists, in a node, the controllers that it has. Init leaves the mount
// read-only if it has none.
func OfNode() []string {
	var st unix.Statfs_t
	if unix.Statfs(Mount, &st) != nil || st.Flags&unix.ST_RDONLY != 0 {
		return nil
	}
	return Dir(Mount).Controllers()
}

// Writable reports whether this process may divide the cgroup and move processes into it.
func (d Dir) Writable() bool {
	return !slices.ContainsFunc([]string{".", "cgroup.procs", "cgroup.subtree_control"}, func(file string) bool {
		return unix.Access(string(d.Sub(file)), unix.W_OK) != nil
	})
}

// HoldsOnly reports whether no other process is in d or below it.
func (d Dir) HoldsOnly(pids ...int) bool {
	for _, word := range d.Words("cgroup.procs") {
		if pid, _ := strconv.Atoi(word); !slices.Contains(pids, pid) {
			return false
		}
	}
	return !slices.ContainsFunc(d.Children(), func(child Dir) bool { return !child.HoldsOnly() })
}
