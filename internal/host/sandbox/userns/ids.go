// Package userns runs kelp again as the root of a new user namespace that
// holds the user's own ID and their subordinate IDs.
package userns

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
)

// Range is a run of host IDs.
type Range struct {
	Start uint32 `json:"start"`
	Count uint32 `json:"count"`
}

// End is the first ID after the range.
func (r Range) End() uint64 { return uint64(r.Start) + uint64(r.Count) }

// Map lists the host IDs of a namespace in the order of their IDs inside,
// which count from 0. The first range is the user's own ID.
type Map []Range

// Size is the number of IDs in the namespace.
func (m Map) Size() uint32 {
	var n uint32
	for _, r := range m {
		n += r.Count
	}
	return n
}

// Identity is the mapping of a nested namespace that keeps every ID. The
// kernel wants one line for each range of the parent.
func (m Map) Identity() []syscall.SysProcIDMap {
	lines := m.lines()
	for i := range lines {
		lines[i].HostID = lines[i].ContainerID
	}
	return lines
}

func (m Map) lines() []syscall.SysProcIDMap {
	var lines []syscall.SysProcIDMap
	next := 0
	for _, r := range m {
		lines = append(lines, syscall.SysProcIDMap{ContainerID: next, HostID: int(r.Start), Size: int(r.Count)})
		next += int(r.Count)
	}
	return lines
}

// Without returns the parts of m's ranges that other does not hold.
func (m Map) Without(other Map) Map {
	rest := slices.Clone(m)
	for _, cut := range other {
		var kept Map
		for _, r := range rest {
			if below := min(r.End(), uint64(cut.Start)); below > uint64(r.Start) {
				kept = append(kept, Range{r.Start, uint32(below) - r.Start})
			}
			if above := max(uint64(r.Start), cut.End()); above < r.End() {
				kept = append(kept, Range{uint32(above), uint32(r.End() - above)})
			}
		}
		rest = kept
	}
	return rest
}

// Extend returns m with the IDs of granted that it lacks added at its end, so
// that no ID inside changes its meaning. It fails if granted lacks one of m's.
func (m Map) Extend(granted Map) (Map, error) {
	if len(m) > 0 && m[0] != granted[0] {
		return nil, fmt.Errorf("the user's own ID was %d and is now %d", m[0].Start, granted[0].Start)
	}
	if lost := m.Without(granted); len(lost) > 0 {
		return nil, fmt.Errorf("%s is no longer granted", lost)
	}
	return slices.Concat(m, granted.Without(m)), nil
}

// String spells the ranges as /etc/subuid does.
func (m Map) String() string {
	var parts []string
	for _, r := range m {
		parts = append(parts, fmt.Sprintf("%d:%d", r.Start, r.Count))
	}
	return strings.Join(parts, ", ")
}

// IDs is both maps of a user namespace.
type IDs struct {
	UIDs Map `json:"uids"`
	GIDs Map `json:"gids"`
}

// Single reports whether the namespace holds only the user's own ID.
func (ids IDs) Single() bool { return ids.UIDs.Size() == 1 && ids.GIDs.Size() == 1 }

// Own returns only the user's own IDs.
func (ids IDs) Own() IDs { return IDs{ids.UIDs[:1:1], ids.GIDs[:1:1]} }
