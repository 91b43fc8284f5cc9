package sandbox

import (
	"fmt"
	"path/filepath"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/nodefs"
	"kelp/internal/sys/mount"
)

// stage gives the calling thread a mount namespace with the node's root, as
// far as it comes from the host, at spec.Stage.
func stage(spec Spec) error {
	in := func(path string) string { return filepath.Join(spec.Stage, path) }
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return fmt.Errorf("create a mount namespace: %w", err)
	}
	// The host's later mounts arrive here, and none goes back.
	if err := mount.Propagation("/", unix.MS_SLAVE|unix.MS_REC); err != nil {
		return err
	}
	if err := mount.New("tmpfs", spec.Stage, 0, "mode=0755"); err != nil {
		return err
	}
	// A mount of the user's home must not copy the stage along.
	if err := mount.Propagation(spec.Stage, unix.MS_UNBINDABLE); err != nil {
		return err
	}
	if err := mount.New("tmpfs", in(nodefs.Sockets), unix.MS_NOEXEC, "mode=0700,size=1m"); err != nil {
		return err
	}
	if err := bindFixed(spec.Data, in(nodefs.Var)); err != nil {
		return err
	}
	if err := bindReadOnly(spec.Payload, in(nodefs.Payload)); err != nil {
		return err
	}
	for i, m := range spec.Mounts {
		err := mount.Bind(m.Host, in(nodefs.StagedMount(i)))
		if err == nil {
			err = guard(m, in(nodefs.StagedMount(i)), spec)
		}
		if err != nil {
			return fmt.Errorf("mount %s: %w", m.Host, err)
		}
	}
	return mount.Propagation(spec.Stage, unix.MS_PRIVATE)
}

// bindFixed is mount.Bind, with none of the host's later mounts.
func bindFixed(source, target string) error {
	if err := mount.Bind(source, target); err != nil {
		return err
	}
	return fix(target)
}

// fix keeps the host's later mounts and unmounts from target and all below it.
func fix(target string) error { return mount.Propagation(target, unix.MS_PRIVATE|unix.MS_REC) }

// bindReadOnly makes a mount that stays read-only: a later mount of the host's
// would arrive writable below it.
func bindReadOnly(source, target string) error {
	if err := bindFixed(source, target); err != nil {
		return err
	}
	return mount.ReadOnly(target)
}
