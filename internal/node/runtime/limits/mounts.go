package limits

import (
	"maps"
	"path/filepath"
	"slices"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"

	"kelp/internal/node/runtime/spec"
	"kelp/internal/sys/cgroup"
	"kelp/internal/sys/subpath"
)

const onlinePath = "/sys/devices/system/cpu/online"

// layout is the files that a container gets, and the mounts that show them.
type layout struct {
	bundle string
	files  []string
	mounts []specs.Mount
}

func (l *layout) bind(source, destination string) {
	l.mounts = append(l.mounts, specs.Mount{
		Type: "bind", Source: source, Destination: destination, Options: []string{"bind", "ro", "nosuid", "nodev", "noexec"},
	})
}

// show mounts one file, or a folder with all that begin with its name.
func (l *layout) show(name, destination string) {
	for _, file := range slices.Sorted(maps.Keys(contents)) {
		if (file == name || strings.HasSuffix(name, "/") && strings.HasPrefix(file, name)) && !slices.Contains(l.files, file) {
			l.files = append(l.files, file)
		}
	}
	l.bind(filepath.Join(l.bundle, folder, name), destination)
}

// apply makes the files, and adds the mounts after the spec's own of the cgroups.
func (l *layout) apply(s *specs.Spec, n Node) error {
	for _, name := range l.files {
		if err := create(l.bundle, name, n.CPUs); err != nil {
			return err
		}
	}
	s.Mounts = slices.Insert(s.Mounts, slices.IndexFunc(s.Mounts, isCgroups)+1, l.mounts...)
	return nil
}

func isCgroups(m specs.Mount) bool { return m.Type == "cgroup" && m.Destination == cgroup.Mount }

// hasOwnSys reports whether the pod has asked for something else at path than the
// runtime's usual view, as a monitoring agent does.
func hasOwnSys(s *specs.Spec, path string) bool {
	return slices.ContainsFunc(s.Mounts, func(m specs.Mount) bool {
		return m.Type != "sysfs" && !isCgroups(m) && (subpath.Within(m.Destination, path) || subpath.Within(path, m.Destination))
	})
}

// Mount gives a container that runc or crun runs the files for what the kernel does
// not enforce. The spec must still have its limits. Mount reports whether the files
// cover a mount of cgroup v2 that programs look for.
func Mount(s *specs.Spec, bundle string, n Node) (covered bool, _ error) {
	if spec.IsSandbox(s) || n.Controls(cgroup.CPU) && n.Controls(cgroup.Memory) {
		return false, nil
	}
	l := &layout{bundle: bundle}
	// A container with nothing masked may run containers itself. It needs a sysfs with
	// no file covered to mount one, and takes the kind of cgroups from the real mount.
	masked := len(s.Linux.MaskedPaths) > 0
	if !n.Controls(cgroup.CPU) {
		if l.files = []string{online}; masked && !hasOwnSys(s, onlinePath) {
			l.show(online, onlinePath)
		}
	}
	switch {
	case !slices.ContainsFunc(s.Mounts, isCgroups), hasOwnSys(s, cgroup.Mount), !masked && Of(s) == Limits{}:
	case len(n.Controllers) > 0 && spec.Namespace(s, specs.CgroupNamespace) == nil:
		// It sees all the node's cgroups, and its own is somewhere below.
	case n.Controls(cgroup.Memory):
		// A JVM reads no memory limit unless the CPU controller is there too.
		l.show(v2+"cgroup.controllers", cgroup.Mount+"/cgroup.controllers")
	case n.hasMemoryFiles():
		// The real folder stays, since a JVM and .NET ask for its type. No file can be added to it.
		for _, name := range n.Files {
			if contents[v2+name] != nil {
				l.show(v2+name, cgroup.Mount+"/"+name)
			}
		}
	default:
		l.show(v2, cgroup.Mount)
		for _, controller := range n.Hierarchies {
			if err := makePoint(bundle, controller); err != nil {
				return false, err
			}
			l.bind(filepath.Join(hierarchiesDir, controller), cgroup.Mount+"/"+controller)
			l.show(v1, cgroup.Mount+"/"+controller)
		}
		covered = n.CoversV2()
	}
	return covered, l.apply(s, n)
}

// MountInSandbox gives a gVisor container that has a memory limit the files for that.
// gVisor has cgroups of version 1 of its own, which count memory but know no limit.
func MountInSandbox(s *specs.Spec, bundle string) error {
	if Of(s).Memory == 0 || !slices.ContainsFunc(s.Mounts, isCgroups) || hasOwnSys(s, cgroup.Mount) {
		return nil
	}
	// gVisor makes this mount a tmpfs, and adds no mount point to it if it is read-only.
	m := &s.Mounts[slices.IndexFunc(s.Mounts, isCgroups)]
	m.Options = append(slices.DeleteFunc(m.Options, func(option string) bool { return option == "ro" }), "mode=0555", "size=4096")
	l := &layout{bundle: bundle}
	l.show(v1+"memory.limit_in_bytes", cgroup.Mount+"/memory/memory.limit_in_bytes")
	l.show(v2+"memory.max", cgroup.Mount+"/memory.max")
	l.show(v2+"memory.current", cgroup.Mount+"/memory.current")
	return l.apply(s, Node{})
}
