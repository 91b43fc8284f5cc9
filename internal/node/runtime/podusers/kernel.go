package podusers

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/idblock"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/runtime/idmap"
)

// kernel finds out by trial which mounts can be ID-mapped.
type kernel struct {
	// userns is any user namespace, to try with.
	userns func() (*os.File, error)
	// mapsImages returns nil if the snapshotter's mounts can be.
	mapsImages func() error
}

func newKernel(n *plan.Node) *kernel {
	k := &kernel{userns: sync.OnceValues(func() (*os.File, error) {
		if n.Config.UserNamespaces.DisableIDMappedMounts {
			return nil, errors.New("userNamespaces.disableIDMappedMounts is set")
		}
		return idmap.NewNamespace(idblock.Block{UID: 1, GID: 1, Size: 1}, "user")
	})}
	k.mapsImages = sync.OnceValue(func() error {
		if n.Snapshotter != "overlayfs" {
			return errors.New("images are on the host's file system")
		}
		return k.mapsOverlays()
	})
	return k
}

// maps returns nil if path can be ID-mapped, or else the cause.
func (k *kernel) maps(path string) error {
	userns, err := k.userns()
	if err != nil {
		return err
	}
	tree, err := idmap.Mapped(path, userns)
	if err != nil {
		return fmt.Errorf("the kernel lets the node ID-map only a file system that it mounted itself (%w)", errors.Unwrap(err))
	}
	return tree.Close()
}

// mapsOverlays never attaches its overlay, so that a kill leaves no mount behind.
func (k *kernel) mapsOverlays() error {
	userns, err := k.userns()
	if err != nil {
		return err
	}
	dir := filepath.Join(nodefs.Run, "idmap-trial")
	a, b := dir+"/a", dir+"/b"
	defer os.RemoveAll(dir) //nolint:errcheck // Two empty folders in memory.
	if err := errors.Join(os.MkdirAll(a, 0o700), os.MkdirAll(b, 0o700)); err != nil {
		return err
	}
	overlay, err := detachedOverlay(a + ":" + b)
	if err != nil {
		return os.NewSyscallError("mount an overlay", err)
	}
	defer unix.Close(overlay)
	if err := idmap.Map(overlay, userns); err != nil {
		return fmt.Errorf("the kernel cannot ID-map an overlay (%w)", err)
	}
	return nil
}

func detachedOverlay(lower string) (fd int, _ error) {
	fs, err := unix.Fsopen("overlay", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return -1, err
	}
	defer unix.Close(fs)
	if err := cmp.Or(unix.FsconfigSetFlag(fs, "userxattr"), unix.FsconfigSetString(fs, "lowerdir", lower), unix.FsconfigCreate(fs)); err != nil {
		return -1, err
	}
	return unix.Fsmount(fs, unix.FSMOUNT_CLOEXEC, 0)
}
