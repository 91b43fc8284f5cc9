// Package podinfo carries what the runtime must know of a whole pod before it
// makes the sandbox. CRI shows it only one container at a time, and later. The
// kubelet's process writes a file into the folder of each pod that has a
// RuntimeClass or hostUsers: false, and containerd and the shims read it.
package podinfo

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"kelp/internal/contract/nodefs"
	"kelp/internal/node/runtime/idledger"
	"kelp/internal/sys/sparefile"
)

const (
	fileName = "kelp.json"
	// foundIDs has the IDs that the runtime has since found in the pod's images and volumes.
	foundIDs = "kelp-ids.json"
)

// Pod is what the file holds. It never changes once written.
type Pod struct {
	// IDs are the users and groups that the pod is known to use.
	IDs []uint32 `json:"ids,omitempty"`
	// Containers has the names of all but ephemeral ones, and Images their images
	// and those of volumes.
	Containers []string `json:"containers,omitempty"`
	Images     []string `json:"images,omitempty"`
	// Claims are NAMESPACE/NAME.
	Claims []string `json:"claims,omitempty"`
	// RunsOnce is set for restartPolicy: Never.
	RunsOnce bool `json:"runsOnce,omitempty"`

	Shares []Share `json:"shares,omitempty"`
}

// A Share is a folder that a gVisor sandbox mounts once, for all its containers.
type Share struct {
	Kind Kind `json:"kind"`
	// Size is the limit of a Memory share in bytes, or 0.
	Size   int64   `json:"size,omitempty"`
	Mounts []Mount `json:"mounts"`
}

// Kind says where a share's files are.
type Kind string

const (
	// Scratch is a folder of the node that only this pod uses.
	Scratch Kind = "scratch"
	// Claim is a folder of the node that other pods may use too.
	Claim Kind = "claim"
	// Mirror is a copy, in the sandbox, of a folder that the kubelet updates.
	Mirror Kind = "mirror"
	// Memory is a folder that exists only in the sandbox.
	Memory Kind = "memory"
)

// Mount is a path in the container of that name.
type Mount struct {
	Container string `json:"container"`
	Path      string `json:"path"`
}

// Dir returns the kubelet's folder for a pod.
func Dir(uid string) string { return filepath.Join(nodefs.KubeletRoot, "pods", uid) }

// Exists reports whether the pod with that folder has its file.
func Exists(dir string) bool {
	_, err := os.Stat(filepath.Join(dir, fileName))
	return err == nil
}

// Write makes the file in a pod's folder.
func Write(dir string, p Pod) error {
	if err := os.MkdirAll(dir, 0o750); err != nil {
		return err
	}
	return sparefile.Write(filepath.Join(dir, fileName), p)
}

// Read returns the file in a pod's folder. A pod that is not the kubelet's has
// no folder, and gets the zero value.
func Read(dir string) (p Pod, err error) {
	if _, err := os.Stat(filepath.Join(dir, "volumes")); errors.Is(err, os.ErrNotExist) {
		return p, nil
	}
	if err := sparefile.Read(filepath.Join(dir, fileName), &p); err != nil {
		return p, fmt.Errorf("the kubelet has not described the pod to the runtime; its other events say why: %w", err)
	}
	if err := sparefile.Read(filepath.Join(dir, foundIDs), &p.IDs); !errors.Is(err, os.ErrNotExist) {
		return p, err
	}
	return p, nil
}

// AddIDs adds to the IDs that Read returns.
func AddIDs(dir string, ids []uint32) error {
	p, err := Read(dir)
	if err != nil || len(ids) == 0 {
		return err
	}
	return sparefile.Write(filepath.Join(dir, foundIDs), slices.Compact(slices.Sorted(slices.Values(append(p.IDs, ids...)))))
}

// Needs is what the pod asks of a block of IDs.
func (p Pod) Needs() idledger.Needs { return idledger.Needs{IDs: p.IDs, Claims: p.Claims} }
