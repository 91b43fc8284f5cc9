package limits

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"kelp/internal/sys/cgroup"
	"kelp/internal/sys/mount"
)

// hierarchiesDir has a mount for each of v1Controllers, on a host with cgroup v1.
// The root of a pod with its own IDs can reach it.
const hierarchiesDir = "/run/cgroup-v1"

// v1Controllers are those without which a JVM looks for no limit at all.
var v1Controllers = []string{cgroup.Memory, cgroup.CPU, "cpuacct", "cpuset"}

// MountHierarchies mounts the host's hierarchies of cgroup v1 in the node, read-only,
// if the memory controller is in one. Programs then look for their limits wherever
// the table of mounts shows such a hierarchy, so each container needs those mounts,
// though its own files cover them.
func MountHierarchies() (errs error) {
	own, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return err
	}
	hierarchies := hierarchiesIn(string(own))
	if hierarchies[cgroup.Memory] == "" {
		return nil
	}
	for _, controller := range v1Controllers {
		if options := hierarchies[controller]; options != "" && !isHierarchy(controller) {
			const flags = unix.MS_RDONLY | unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
			errs = errors.Join(errs, mount.New("cgroup", filepath.Join(hierarchiesDir, controller), flags, options))
		}
	}
	return errs
}

// hierarchiesIn reads /proc/PID/cgroup. It returns, for each controller under cgroup v1,
// the mount options that name its hierarchy, such as "cpu,cpuacct".
func hierarchiesIn(text string) map[string]string {
	all := map[string]string{}
	for line := range strings.Lines(text) {
		if fields := strings.SplitN(line, ":", 3); len(fields) == 3 && fields[0] != "0" {
			for controller := range strings.SplitSeq(fields[1], ",") {
				all[controller] = fields[1]
			}
		}
	}
	return all
}

func isHierarchy(controller string) bool {
	var st unix.Statfs_t
	return unix.Statfs(filepath.Join(hierarchiesDir, controller), &st) == nil && st.Type == unix.CGROUP_SUPER_MAGIC
}

// Node is what decides where a container's programs look for their limits.
type Node struct {
	CPUs CPUs
	// Controllers are those of the node's own cgroups, if it has any.
	Controllers []string
	// Hierarchies names the controllers that MountHierarchies has mounted.
	Hierarchies []string
	// Files are those in the cgroup v2 folder that a container sees if the node has no cgroups.
	Files []string
}

// ThisNode describes the caller's node.
func ThisNode() (Node, error) {
	cpus, err := NodeCPUs()
	n := Node{CPUs: cpus, Controllers: cgroup.OfNode()}
	n.Hierarchies = slices.DeleteFunc(slices.Clone(v1Controllers), func(c string) bool { return !isHierarchy(c) })
	entries, _ := os.ReadDir(cgroup.Mount)
	for _, entry := range entries {
		if entry.Type().IsRegular() {
			n.Files = append(n.Files, entry.Name())
		}
	}
	return n, err
}

// Controls reports whether the kernel enforces a controller's limits.
func (n Node) Controls(controller string) bool { return slices.Contains(n.Controllers, controller) }

// hasMemoryFiles reports whether a container's cgroup has files for memory to mount over.
func (n Node) hasMemoryFiles() bool {
	return n.Controls(cgroup.Memory) || len(n.Controllers) == 0 && slices.Contains(n.Files, "memory.max")
}

// CoversV2 reports whether programs look for cgroup v2, and find a folder of plain files in its place.
func (n Node) CoversV2() bool { return len(n.Hierarchies) == 0 && !n.hasMemoryFiles() }
