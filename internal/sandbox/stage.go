package sandbox

import (
	"fmt"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"kelp/internal/layout"
	"kelp/internal/mount"
)

// StagedMount is where the node finds the user's mount with this index. Init
// binds it to its place after the host's root is gone, when no link on the way
// can lead outside.
func StagedMount(index int) string { return "/kelp/mounts/" + strconv.Itoa(index) }

// stage gives the calling thread a mount namespace with the node's root, as
// far as it comes from the host, at spec.Stage.
func stage(spec Spec) error {
	in := func(path string) string { return filepath.Join(spec.Stage, path) }
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return fmt.Errorf("create a mount namespace: %w", err)
	}
	// A later mount of the host's would arrive writable below a read-only one.
	if err := mount.Propagation("/", unix.MS_PRIVATE|unix.MS_REC); err != nil {
		return err
	}
	if err := mount.New("tmpfs", spec.Stage, 0, "mode=0755"); err != nil {
		return err
	}
	// A mount of the user's home must not copy the stage along.
	if err := mount.Propagation(spec.Stage, unix.MS_UNBINDABLE); err != nil {
		return err
	}
	if err := mount.New("tmpfs", in(layout.Sockets), unix.MS_NOEXEC, "mode=0700,size=1m"); err != nil {
		return err
	}
	if err := mount.Bind(spec.Data, in(layout.Var)); err != nil {
		return err
	}
	if err := mount.BindReadOnly(spec.Payload, in(layout.Payload)); err != nil {
		return err
	}
	for i, m := range spec.Mounts {
		err := mount.Bind(m.Host, in(StagedMount(i)))
		if err == nil {
			err = guard(m, in(StagedMount(i)), spec)
		}
		if err != nil {
			return fmt.Errorf("mount %s: %w", m.Host, err)
		}
	}
	return mount.Propagation(spec.Stage, unix.MS_PRIVATE)
}
