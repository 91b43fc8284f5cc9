package gvisor

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"kelp/internal/contract/config"
	"kelp/internal/contract/idblock"
	"kelp/internal/contract/nodefs"
	"kelp/internal/node/runtime/remap"
	"kelp/internal/node/runtime/spec"
	"kelp/internal/sys/subpath"
)

// fit rewrites a bundle, whose root is mounted, so that runsc can run it here.
func fit(ctx context.Context, pool slots, id, bundle string) error {
	s, err := spec.Read(bundle)
	if err != nil {
		return err
	}
	node, err := spec.NodeIDs()
	if err != nil {
		return err
	}
	switch {
	case pool.wanted(s):
		if err = pool.inject(ctx, s, id, bundle); err == nil {
			err = giveSandbox(s, bundle)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", config.UserNamespaceAnnotation, err)
		}
	case pool.config.Enabled && len(s.Linux.UIDMappings) == 0:
		block, err := BlockOf(ctx, pool.ledger, s.Annotations[sandboxID])
		if err == nil && block.Size > 0 {
			err = inherit(s, bundle, block)
		}
		if err != nil {
			return err
		}
	}
	if err := remap.Container(bundle, s); err != nil {
		return err
	}
	if err := spec.CheckUser(s, node); err != nil {
		return err
	}
	settings := flags(len(s.Linux.UIDMappings) > 0)
	if err := writeSettings(bundle, settings); err != nil {
		return err
	}
	if err := joinPodCgroup(s); err != nil {
		return err
	}
	if err := showLimits(s, bundle); err != nil {
		return err
	}
	// runsc's ignore-cgroups covers only a pod's first container.
	spec.DropCgroups(s)
	makeUserNamespace(s)
	keepENOSYS(s.Linux.Seccomp)
	shared, err := readShares(s, bundle)
	if err != nil {
		return err
	}
	if spec.IsSandbox(s) {
		err = shared.declare(s)
	} else {
		keepTmp(s)
		namePIDNamespace(s, id)
		err = shared.join(ctx, s, id, bundle, settings)
	}
	if err != nil {
		return err
	}
	return spec.Write(bundle, s)
}

// keepTmp leaves /tmp a folder of the image. gVisor would cover an empty one with
// memory that has no limit, and is writable on a read-only root. Any mount there
// stops that, and it skips one of a type that it does not know.
func keepTmp(s *specs.Spec) {
	if !slices.ContainsFunc(s.Mounts, func(m specs.Mount) bool { return m.Destination == "/tmp" }) {
		s.Mounts = append(s.Mounts, specs.Mount{Destination: "/tmp", Type: "image"})
	}
}

// namePIDNamespace puts a container with the processes that it is to see. To gVisor
// a path is only a name, and containerd's are all the same: that of the sandbox.
func namePIDNamespace(s *specs.Spec, id string) {
	switch ns, target := spec.Namespace(s, specs.PIDNamespace), s.Annotations[TargetAnnotation]; {
	case ns == nil:
	case target != "":
		ns.Path = "/" + target
	case ns.Path == "":
		ns.Path = "/" + id
	default:
		// Without an entry it joins pause, which then outlives the others as PID 1.
		s.Linux.Namespaces = slices.DeleteFunc(s.Linux.Namespaces, func(ns specs.LinuxNamespace) bool { return ns.Type == specs.PIDNamespace })
	}
}

// giveSandbox gives the sandbox's own root, which holds only pause, to the slot's root.
func giveSandbox(s *specs.Spec, bundle string) error {
	uid, gid := int(s.Linux.UIDMappings[0].HostID), int(s.Linux.GIDMappings[0].HostID)
	if err := os.Chown(filepath.Join(bundle, "rootfs"), uid, gid); err != nil {
		return err
	}
	return openBundle(bundle, gid)
}

// openBundle lets a slot's root enter a bundle, as containerd does for a user
// namespace that it knows of.
func openBundle(bundle string, gid int) error {
	if err := os.Chown(bundle, -1, gid); err != nil {
		return err
	}
	return os.Chmod(bundle, 0o710)
}

// inherit makes a container what containerd would have made for a pod with its
// sandbox's block b. Its gofer needs those IDs as much as the sandbox does: it opens
// the top of each mount, and as the node's root it would open the user's private files.
func inherit(s *specs.Spec, bundle string, b idblock.Block) error {
	s.Linux.Namespaces = append(s.Linux.Namespaces, specs.LinuxNamespace{Type: specs.UserNamespace})
	s.Linux.UIDMappings, s.Linux.GIDMappings = b.UIDs(), b.GIDs()
	for i := range s.Mounts {
		if m := &s.Mounts[i]; subpath.Within(m.Source, nodefs.ContainerdRoot) {
			m.UIDMappings, m.GIDMappings = b.UIDs(), b.GIDs()
		}
	}
	return openBundle(bundle, int(s.Linux.GIDMappings[0].HostID))
}

// makeUserNamespace has runsc make a user namespace with the pod's mappings. It
// cannot join the one that containerd made: the kernel lets only a process with
// one thread do that.
func makeUserNamespace(s *specs.Spec) {
	if ns := spec.Namespace(s, specs.UserNamespace); ns != nil {
		ns.Path = ""
	}
}

// keepENOSYS keeps the rules that answer "no such call", which runsc would turn
// into EPERM. glibc then starts no thread, since the default profile has such a
// rule for clone3. A trace with no tracer gives the right answer.
func keepENOSYS(profile *specs.LinuxSeccomp) {
	if profile == nil {
		return
	}
	enosys := func(action specs.LinuxSeccompAction, errno *uint) bool {
		return action == specs.ActErrno && errno != nil && *errno == uint(unix.ENOSYS)
	}
	if enosys(profile.DefaultAction, profile.DefaultErrnoRet) {
		profile.DefaultAction = specs.ActTrace
	}
	for i, rule := range profile.Syscalls {
		if enosys(rule.Action, rule.ErrnoRet) {
			profile.Syscalls[i].Action = specs.ActTrace
		}
	}
}
