package gvisor

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	securejoin "github.com/cyphar/filepath-securejoin"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"kelp/internal/config"
	"kelp/internal/layout"
	"kelp/internal/runtime/idpool"
	"kelp/internal/runtime/remap"
	"kelp/internal/runtime/spec"
	"kelp/internal/subpath"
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
	var inherited idpool.Block
	switch {
	case pool.wanted(s):
		if err = pool.inject(ctx, s, id, bundle); err == nil {
			err = giveSandbox(s, bundle)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", config.UserNamespaceAnnotation, err)
		}
	case pool.config.Enabled && len(s.Linux.UIDMappings) == 0:
		if inherited, err = BlockOf(ctx, pool.ledger, s.Annotations["io.kubernetes.cri.sandbox-id"]); err != nil {
			return err
		}
		if inherited.Size > 0 {
			lendMappings(s, inherited)
			makeMountPoints(s, filepath.Join(bundle, "rootfs"))
		}
	}
	if err := remap.Container(&taskapi.CreateTaskRequest{Bundle: bundle}, s); err != nil {
		return err
	}
	if err := spec.CheckUser(s, node); err != nil {
		return err
	}
	if err := writeSettings(bundle, flags(len(s.Linux.UIDMappings) > 0, inherited.Size > 0)); err != nil {
		return err
	}
	if inherited.Size > 0 {
		s.Linux.UIDMappings, s.Linux.GIDMappings = nil, nil
	}
	if err := joinPodCgroup(s); err != nil {
		return err
	}
	// runsc's ignore-cgroups covers only a pod's first container.
	spec.DropCgroups(s)
	makeUserNamespace(s)
	keepENOSYS(s.Linux.Seccomp)
	return spec.Write(bundle, s)
}

// giveSandbox lets the slot's root reach the sandbox's own root, as containerd
// does for a user namespace that it knows of. That root holds only pause.
func giveSandbox(s *specs.Spec, bundle string) error {
	uid, gid := int(s.Linux.UIDMappings[0].HostID), int(s.Linux.GIDMappings[0].HostID)
	if err := os.Chown(filepath.Join(bundle, "rootfs"), uid, gid); err != nil {
		return err
	}
	if err := os.Chown(bundle, -1, gid); err != nil {
		return err
	}
	return os.Chmod(bundle, 0o710)
}

// lendMappings makes s, for a while, what containerd would have made for a pod
// with the block b. The sandbox, which opens the container's files, has those IDs.
func lendMappings(s *specs.Spec, b idpool.Block) {
	s.Linux.UIDMappings, s.Linux.GIDMappings = b.UIDs(), b.GIDs()
	for i := range s.Mounts {
		if m := &s.Mounts[i]; subpath.Within(m.Source, layout.ContainerdRoot) {
			m.UIDMappings, m.GIDMappings = b.UIDs(), b.GIDs()
		}
	}
}

// makeMountPoints does early what the container's gofer, as the node's root,
// could not do once the root is ID-mapped. A fault is left for runsc to report.
func makeMountPoints(s *specs.Spec, root string) {
	for _, m := range append([]specs.Mount{{Destination: s.Process.Cwd}, {Destination: "/etc"}}, s.Mounts...) {
		path, err := securejoin.SecureJoin(root, m.Destination)
		if err != nil {
			continue
		}
		if source, err := os.Stat(m.Source); m.Type != "bind" || err != nil || source.IsDir() {
			_ = os.MkdirAll(path, 0o755)
		} else if os.MkdirAll(filepath.Dir(path), 0o755) == nil {
			_ = unix.Mknod(path, unix.S_IFREG|0o644, 0)
		}
	}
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
