// Package remap makes a container's root and mounts belong to its pod's block of
// IDs.
package remap

import (
	"os"
	"path/filepath"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"kelp/internal/contract/idblock"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/owners"
	"kelp/internal/node/runtime/idmap"
	"kelp/internal/node/runtime/spec"
)

const imageVolumes = nodefs.ContainerdState + "/io.containerd.grpc.v1.cri/image-volumes/"

// Container finishes what a container of a pod with hostUsers: false
// needs. The kubelet's volumes are ready by then. What is left is the root and
// the files that containerd adds. Any other container stays as it is.
// The root must be mounted in the bundle.
func Container(bundle string, s *specs.Spec) error {
	if len(s.Linux.UIDMappings) == 0 || len(s.Linux.GIDMappings) == 0 {
		return nil
	}
	b := idblock.BlockOfMaps(s.Linux.UIDMappings, s.Linux.GIDMappings)
	for i := range s.Mounts {
		switch m := &s.Mounts[i]; {
		case len(m.UIDMappings) > 0 && strings.HasPrefix(m.Source, nodefs.ContainerdRoot+"/"):
			m.UIDMappings, m.GIDMappings = nil, nil
			if err := owners.Shift(m.Source, b); err != nil {
				return err
			}
		case len(m.UIDMappings) > 0, strings.HasPrefix(m.Source, imageVolumes) && !owners.Shifted(m.Source, b):
			m.UIDMappings, m.GIDMappings = b.UIDs(), b.GIDs()
		}
	}
	root := filepath.Join(bundle, "rootfs")
	if owners.Shifted(root, b) {
		return nil // It is a copy of the image, made for this block.
	}
	return mapInPlace(root, s, b)
}

func mapInPlace(path string, s *specs.Spec, b idblock.Block) (err error) {
	var userns *os.File
	if ns := spec.Namespace(s, specs.UserNamespace); ns != nil && ns.Path != "" {
		userns, err = os.Open(ns.Path)
	} else {
		userns, err = idmap.NewNamespace(b, "user")
	}
	if err != nil {
		return err
	}
	defer userns.Close()
	tree, err := idmap.Mapped(path, userns)
	if err != nil {
		return err
	}
	defer tree.Close()
	return replace(path, tree)
}

// replace puts a detached mount in the place of the one at path.
func replace(path string, tree *os.File) error {
	if err := unix.Unmount(path, unix.MNT_DETACH); err != nil {
		return &os.PathError{Op: "unmount", Path: path, Err: err}
	}
	if err := unix.MoveMount(int(tree.Fd()), "", unix.AT_FDCWD, path, unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
		return &os.PathError{Op: "move_mount", Path: path, Err: err}
	}
	return nil
}
