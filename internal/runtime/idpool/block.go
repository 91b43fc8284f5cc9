// Package idpool hands out blocks of a node's user and group IDs, so that a pod
// can have a user namespace that shares no ID with another's. A Pool says which
// blocks there are, and the Ledger which of them are taken. Several pools may
// cover the same IDs: the one ledger keeps their blocks apart.
package idpool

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
}

func (b Block) String() string { return fmt.Sprintf("%d-%d", b.UID, b.UID+b.Size-1) }

// Overlaps reports whether the blocks share a user ID or a group ID.
func (b Block) Overlaps(o Block) bool {
	meet := func(x, y uint32) bool {
		return uint64(x) < uint64(y)+uint64(o.Size) && uint64(y) < uint64(x)+uint64(b.Size)
	}
	return meet(b.UID, o.UID) || meet(b.GID, o.GID)
}

// Small reports whether the block ends before nobody's ID.
func (b Block) Small() bool { return b.Size <= Nobody }

// UIDs maps a pod's users to the block.
func (b Block) UIDs() Map { return b.mapTo(b.UID) }

// GIDs maps a pod's groups to the block.
func (b Block) GIDs() Map { return b.mapTo(b.GID) }

// mapTo gives a small block's last ID to nobody, whom many images run as.
func (b Block) mapTo(first uint32) Map {
	if !b.Small() || b.Size == 1 {
		return Map{{HostID: first, Size: b.Size}}
	}
	return Map{{HostID: first, Size: b.Size - 1}, {ContainerID: Nobody, HostID: first + b.Size - 1, Size: 1}}
}

// Map is the lines of a uid_map or gid_map.
type Map []specs.LinuxIDMapping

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
