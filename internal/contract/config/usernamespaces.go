package config

import (
	"cmp"
	"errors"
)

// Bounds of UserNamespaces.
const (
	// DefaultIDsPerPod covers the IDs that images use.
	DefaultIDsPerPod = 65536
	minIDsPerPod     = 128
	maxIDsPerPod     = 1 << 30
	// MaxIDBlocks is more than the pods that any node runs.
	MaxIDBlocks = 65536
)

// UserNamespaces configures the blocks of IDs that pods with hostUsers: false
// get. IDs are numbered as in the node, where the user's subordinate IDs
// start at 1. A pod that already has a block keeps it when these change.
type UserNamespaces struct {
	// IDsPerPod is the number of IDs in a block, from 128 to 2³⁰. The default is
	// 65536, or 2048 if you have too few subordinate IDs for that. A pod that runs its
	// own cluster needs a larger block.
	IDsPerPod uint32 `json:"idsPerPod,omitempty"`
	// FirstID is the first ID of the first block. Lower IDs are left for ordinary
	// pods. The default is 65536, or IDsPerPod if that is larger. For small blocks, it
	// is 12288 if you have fewer than 131072 subordinate IDs.
	FirstID uint32 `json:"firstID,omitempty"`
	// MaxBlocks is the maximum number of blocks. By default, kelp uses as many as fit.
	MaxBlocks uint32 `json:"maxBlocks,omitempty"`
	// DisableIDMappedMounts makes kelp copy images and change the owners of volumes'
	// files, even where the kernel could use an ID-mapped mount instead.
	DisableIDMappedMounts bool `json:"disableIDMappedMounts,omitempty"`
}

// Size is IDsPerPod, or its default.
func (u UserNamespaces) Size() uint32 { return cmp.Or(u.IDsPerPod, DefaultIDsPerPod) }

func (c *Config) validateUserNamespaces() error {
	var errs []error
	u := c.UserNamespaces
	if u.Size() < minIDsPerPod || u.Size() > maxIDsPerPod {
		errs = append(errs, fieldErrorf("userNamespaces.idsPerPod", "%d is not from %d to %d", u.IDsPerPod, minIDsPerPod, maxIDsPerPod))
	}
	if u.FirstID != 0 && u.FirstID < u.Size() {
		errs = append(errs, fieldErrorf("userNamespaces.firstID", "%d lies in the node's own first block; use %d or more", u.FirstID, u.Size()))
	}
	if u.MaxBlocks > MaxIDBlocks {
		errs = append(errs, fieldErrorf("userNamespaces.maxBlocks", "%d is more than %d", u.MaxBlocks, MaxIDBlocks))
	}
	if _, set := c.Kubelet.Config["userNamespaces"]; set {
		errs = append(errs, fieldErrorf("kubelet.config.userNamespaces", "kelp gives pods their IDs, not the kubelet; use userNamespaces.idsPerPod"))
	}
	return errors.Join(errs...)
}
