// Package idblock divides a node's user and group IDs into blocks, so that a pod
// can have a user namespace that shares no ID with another pod's. A Pool lists the
// blocks, and package idledger records which are taken. Several pools may cover
// the same IDs, and the one ledger keeps their blocks from overlapping.
package idblock

import (
	"fmt"

	specs "github.com/opencontainers/runtime-spec/specs-go"
)

// Nobody is the ID of the user nobody and the group nogroup.
const Nobody = 65534

// Block is a run of user IDs and one of group IDs, numbered as in the node.
type Block struct {
	UID  uint32 `json:"uid"`
	GID  uint32 `json:"gid"`
	Size uint32 `json:"size"`
	// Low is how many of a small block's IDs stand for the pod's from 0 up. Those
	// after them stand for the IDs in High, which is text so that blocks compare.
	// With no Low, all but the last count from 0, and that is nobody.
	Low  uint32 `json:"low,omitempty"`
	High string `json:"high,omitempty"`
}

func (b Block) String() string { return fmt.Sprintf("%d-%d", b.UID, b.UID+b.Size-1) }

// Overlaps reports whether the blocks share a user ID or a group ID.
func (b Block) Overlaps(o Block) bool {
	meet := func(x, y uint32) bool {
		return uint64(x) < uint64(y)+uint64(o.Size) && uint64(y) < uint64(x)+uint64(b.Size)
	}
	return meet(b.UID, o.UID) || meet(b.GID, o.GID)
}

// SameIDs reports whether the blocks are the same IDs of the node.
func (b Block) SameIDs(o Block) bool { return b.UID == o.UID && b.GID == o.GID && b.Size == o.Size }

// Small reports whether the block ends before nobody's ID.
func (b Block) Small() bool { return b.Size <= Nobody }

// UIDs maps a pod's users to the block.
func (b Block) UIDs() Map { return b.mapTo(b.UID) }

// GIDs maps a pod's groups to the block.
func (b Block) GIDs() Map { return b.mapTo(b.GID) }

func (b Block) mapTo(first uint32) Map {
	if b.Low > 0 {
		return b.sparseMap(first)
	}
	if !b.Small() || b.Size == 1 {
		return Map{{HostID: first, Size: b.Size}}
	}
	return Map{{HostID: first, Size: b.Size - 1}, {ContainerID: Nobody, HostID: first + b.Size - 1, Size: 1}}
}

// Map is the lines of a uid_map or gid_map.
type Map []line

type line = specs.LinuxIDMapping

// ToNode returns the node's ID for one of the pod's, or id and false if the pod
// has no such ID.
func (m Map) ToNode(id uint32) (uint32, bool) {
	for _, line := range m {
		if id >= line.ContainerID && id-line.ContainerID < line.Size {
			return id - line.ContainerID + line.HostID, true
		}
	}
	return id, false
}

// ToPod is the reverse of ToNode.
func (m Map) ToPod(id uint32) (uint32, bool) {
	for _, line := range m {
		if id >= line.HostID && id-line.HostID < line.Size {
			return id - line.HostID + line.ContainerID, true
		}
	}
	return id, false
}
