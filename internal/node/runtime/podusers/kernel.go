package podusers

import (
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

func (k *kernel) mapsOverlays() error {
	dir := filepath.Join(nodefs.Run, "idmap-trial")
	a, b, merged := dir+"/a", dir+"/b", dir+"/merged"
	defer os.RemoveAll(dir) //nolint:errcheck // Three empty folders in memory.
	if err := errors.Join(os.MkdirAll(a, 0o700), os.MkdirAll(b, 0o700), os.MkdirAll(merged, 0o700)); err != nil {
		return err
	}
	if err := unix.Mount("overlay", merged, "overlay", 0, "userxattr,lowerdir="+a+":"+b); err != nil {
		return os.NewSyscallError("mount an overlay", err)
	}
	return errors.Join(k.maps(merged), unix.Unmount(merged, unix.MNT_DETACH))
}
