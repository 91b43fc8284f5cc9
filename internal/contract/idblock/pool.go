package idblock

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"kelp/internal/contract/config"
)

// Node describes the IDs of a node, which count from 0, by the length of each
// line of its ID maps. The kernel lets no line of a pod's map span two of them.
type Node struct{ UIDs, GIDs []uint32 }

// Size is the number of IDs that exist both as a user and as a group.
func (n Node) Size() uint32 { return min(sum(n.UIDs), sum(n.GIDs)) }

// Holds reports whether a pod can be given b.
func (n Node) Holds(b Block) bool {
	return b.Size > 0 && lineEnd(n.UIDs, b.UID) >= uint64(b.UID)+uint64(b.Size) && lineEnd(n.GIDs, b.GID) >= uint64(b.GID)+uint64(b.Size)
}

func sum(lines []uint32) (total uint32) {
	for _, length := range lines {
		total += length
	}
	return total
}

// lineEnd returns the first ID after the line that has id, or 0 if none has.
func lineEnd(lines []uint32, id uint32) (end uint64) {
	for _, length := range lines {
		if end += uint64(length); end > uint64(id) {
			return end
		}
	}
	return 0
}

// Pool is a list of blocks. A block's index is its slot.
type Pool []Block

// Where a node has no room above the IDs that images use, small blocks borrow
// those that few images do: above the popular 10001, below distroless's 65532.
const (
	firstBorrowed = 12288
	endBorrowed   = 65532
)

// smallSize gives the usual 65536 subordinate IDs room for 25 blocks.
const smallSize = 2048

// BlockSize returns the size of a node's blocks. Unless cfg says otherwise they
// are full ones, or small ones if the node has no room for a full one.
func BlockSize(n Node, cfg config.UserNamespaces) uint32 {
	if cfg.IDsPerPod == 0 && cfg.FirstID == 0 && len(New(n, config.UserNamespaces{IDsPerPod: cfg.Size(), MaxBlocks: 1})) == 0 {
		return smallSize
	}
	return cfg.Size()
}

// FirstID returns where the blocks of a node start.
func FirstID(n Node, cfg config.UserNamespaces) uint32 {
	switch size := BlockSize(n, cfg); {
	case cfg.FirstID != 0:
		return cfg.FirstID
	case size <= Nobody && n.Size() < 2*config.DefaultIDsPerPod:
		return max(size, firstBorrowed)
	default:
		return max(size, config.DefaultIDsPerPod)
	}
}

// New returns as many blocks as cfg allows and the node has room for.
func New(n Node, cfg config.UserNamespaces) Pool {
	var pool Pool
	size, limit := uint64(BlockSize(n, cfg)), int(cmp.Or(cfg.MaxBlocks, config.MaxIDBlocks))
	for next := uint64(FirstID(n, cfg)); next+size <= uint64(n.Size()) && len(pool) < limit; {
		b := Block{UID: uint32(next), GID: uint32(next), Size: uint32(size)}
		switch {
		case next < config.DefaultIDsPerPod && next+size > endBorrowed:
			next = config.DefaultIDsPerPod
		case !n.Holds(b):
			next = min(lineEnd(n.UIDs, b.UID), lineEnd(n.GIDs, b.GID))
		default:
			pool, next = append(pool, b), next+size
		}
	}
	return pool
}

// Fixed returns count blocks in a row, of which first is the first. Whether
// the node has their IDs is for Node.Holds to say.
func Fixed(first Block, count int) (Pool, error) {
	if first.Size == 0 || count < 1 || count > config.MaxIDBlocks {
		return nil, fmt.Errorf("a pool has from 1 to %d blocks of at least one ID, not %d of %d", config.MaxIDBlocks, count, first.Size)
	}
	if base := max(first.UID, first.GID); uint64(base)+uint64(count)*uint64(first.Size) > math.MaxUint32 {
		return nil, fmt.Errorf("%d blocks of %d IDs from %d overflow the 32 bits of an ID", count, first.Size, base)
	}
	pool := make(Pool, count)
	for slot := range pool {
		offset := uint32(slot) * first.Size
		pool[slot] = Block{UID: first.UID + offset, GID: first.GID + offset, Size: first.Size}
	}
	return pool, nil
}

// Free counts the blocks that no lease touches.
func (p Pool) Free(leases []Lease) (free int) {
	for _, b := range p {
		if !b.Taken(leases) {
			free++
		}
	}
	return free
}

// Taken reports whether a lease touches the block.
func (b Block) Taken(leases []Lease) bool {
	return slices.ContainsFunc(leases, func(l Lease) bool { return l.Overlaps(b) })
}
