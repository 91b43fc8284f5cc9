package idblock

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"kelp/internal/contract/config"
)

// A small block keeps one sixteenth of its IDs, up to maxHigh, for the pod's high
// IDs. The kernel takes a map only if its text fits in a page.
const (
	highShare = 16
	maxHigh   = 128
)

// popular are high IDs that images run as, or that their programs change to. A
// small block maps them unasked, as far as half of its room for high IDs goes.
var popular = []uint32{
	65532, 65533, 65535, 10000, 10001, 10002, 10003, 2000, 2001, 2002, 2102, 3000, 3001, 4000, 5000, 5001, 5050,
	6000, 7000, 8000, 8080, 8983, 9000, 9001, 9999,
}

// Covering returns b with the pod's IDs in ids mapped too, and every ID that b
// maps left in its place. It fails if there is no room, or if one of them is
// among the block's own: a file with that owner would pass for a shifted one.
// IDs that not even a block of the default size has are left out.
func (b Block) Covering(ids []uint32) (Block, bool) {
	if !b.Small() {
		return b, true
	}
	fresh := b.Low == 0
	if fresh {
		b.Low, ids = b.Size-min(max(b.Size/highShare, 1), maxHigh), append([]uint32{Nobody}, ids...)
	}
	high, room := b.highIDs(), int(b.Size-b.Low)
	add := func(id uint32, limit int) bool {
		if id < b.Low || id >= config.DefaultIDsPerPod || slices.Contains(high, id) {
			return true
		} else if len(high) >= limit || id-b.UID < b.Size || id-b.GID < b.Size {
			return false
		}
		high = append(high, id)
		return true
	}
	for _, id := range ids {
		if !add(id, room) {
			return Block{}, false
		}
	}
	if fresh {
		for _, id := range popular {
			add(id, room/2)
		}
	}
	b.High = spell(high)
	return b, true
}

// Lacks returns those of ids that b does not map, and that Covering would.
func (b Block) Lacks(ids []uint32) []uint32 {
	mapped := b.UIDs()
	return slices.DeleteFunc(slices.Clone(ids), func(id uint32) bool {
		_, ok := mapped.ToNode(id)
		return ok || b.Low == 0 || id >= config.DefaultIDsPerPod
	})
}

func (b Block) highIDs() (ids []uint32) {
	for word := range strings.FieldsSeq(b.High) {
		id, _ := strconv.ParseUint(word, 10, 32)
		ids = append(ids, uint32(id))
	}
	return ids
}

func spell(ids []uint32) string {
	var words []string
	for _, id := range ids {
		words = append(words, strconv.FormatUint(uint64(id), 10))
	}
	return strings.Join(words, " ")
}

// sparseMap is in the order in which the kernel shows a map, which runc compares.
func (b Block) sparseMap(first uint32) Map {
	m := Map{{HostID: first, Size: b.Low}}
	for i, id := range b.highIDs() {
		if last := &m[len(m)-1]; i > 0 && id == last.ContainerID+last.Size {
			last.Size++
		} else {
			m = append(m, line{ContainerID: id, HostID: first + b.Low + uint32(i), Size: 1})
		}
	}
	slices.SortFunc(m, func(a, b line) int { return cmp.Compare(a.ContainerID, b.ContainerID) })
	return m
}

// BlockOfMaps returns a block with the same maps as the one that made these.
func BlockOfMaps(uids, gids Map) Block {
	b := Block{UID: uids[0].HostID, GID: gids[0].HostID, Size: uids[0].Size}
	if len(uids) == 1 {
		return b
	}
	var high []uint32
	for b.Low = b.Size; ; b.Size++ {
		id, ok := uids.ToPod(b.UID + b.Size)
		if !ok {
			b.High = spell(high)
			return b
		}
		high = append(high, id)
	}
}
