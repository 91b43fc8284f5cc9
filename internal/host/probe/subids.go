package probe

import (
	"context"
	"errors"
	"math"
	"os"
	"os/exec"
	"strconv"
	"strings"

	"github.com/moby/sys/user"

	"kelp/internal/host/sandbox/userns"
)

// maxRanges keeps a map within the one page that the kernel reads.
const maxRanges = 100

// grantedIDs returns the user's own IDs and the subordinate ones. A grant of
// only UIDs or only GIDs is of no use.
func grantedIDs(ctx context.Context, u User) userns.IDs {
	uids, gids := granted(ctx, u, "/etc/subuid"), granted(ctx, u, "/etc/subgid", "-g")
	if u.UID == 0 {
		// The root of someone else's sandbox holds every ID there, and no other.
		uids, gids = ownNamespace(user.CurrentProcessUIDMap), ownNamespace(user.CurrentProcessGIDMap)
	}
	if len(uids) == 0 || len(gids) == 0 {
		uids, gids = nil, nil
	}
	return userns.IDs{UIDs: newMap(u.UID, uids), GIDs: newMap(u.GID, gids)}
}

func granted(ctx context.Context, u User, file string, getsubidsFlags ...string) []userns.Range {
	text, _ := os.ReadFile(file)
	inFile := parseSubIDs(string(text), u.is)
	nsswitch, _ := os.ReadFile("/etc/nsswitch.conf")
	if len(inFile) > 0 && !grantsAreElsewhere(string(nsswitch)) {
		return inFile
	}
	// It reads the source that newuidmap will.
	out, err := exec.CommandContext(ctx, "getsubids", append(getsubidsFlags, u.String())...).Output()
	if errors.Is(err, exec.ErrNotFound) {
		return inFile
	}
	var ranges []userns.Range
	for line := range strings.Lines(string(out)) {
		if f := strings.Fields(line); len(f) == 4 {
			ranges = appendRange(ranges, f[2], f[3])
		}
	}
	return ranges
}

// grantsAreElsewhere reports whether nsswitch.conf names a directory service for the
// grants. As subuid(5) says, only the first source counts.
func grantsAreElsewhere(nsswitch string) bool {
	for line := range strings.Lines(strings.ToLower(nsswitch)) {
		if list, ok := strings.CutPrefix(line, "subid:"); ok && len(strings.Fields(list)) > 0 {
			return strings.Fields(list)[0] != "files"
		}
	}
	return false
}

// ownNamespace returns the IDs that exist in this user namespace, as it numbers them.
func ownNamespace(read func() ([]user.IDMap, error)) (ranges []userns.Range) {
	lines, _ := read()
	for _, line := range lines {
		ranges = append(ranges, userns.Range{Start: uint32(line.ID), Count: uint32(line.Count)})
	}
	return ranges
}

// parseSubIDs returns the ranges in the text of /etc/subuid or subgid whose
// owners, each a name or a number, are wanted.
func parseSubIDs(text string, wanted func(owner string) bool) []userns.Range {
	var ranges []userns.Range
	for line := range strings.Lines(strings.TrimPrefix(text, "\ufeff")) {
		if f := strings.Split(strings.TrimSpace(line), ":"); len(f) == 3 && wanted(f[0]) {
			ranges = appendRange(ranges, f[1], f[2])
		}
	}
	return ranges
}

func (u User) is(owner string) bool {
	return owner == u.String() || owner == strconv.FormatUint(uint64(u.UID), 10)
}

// appendRange skips what is not a range, as the host's own tools do.
func appendRange(ranges []userns.Range, startText, countText string) []userns.Range {
	start, err1 := strconv.ParseUint(startText, 10, 32)
	count, err2 := strconv.ParseUint(countText, 10, 32)
	if err1 != nil || err2 != nil || count == 0 || start+count > math.MaxUint32 {
		return ranges
	}
	return append(ranges, userns.Range{Start: uint32(start), Count: uint32(count)})
}

// newMap puts own first, and drops every ID that would be there twice. It drops
// the host's root too, which must never be in the node.
func newMap(own uint32, ranges []userns.Range) userns.Map {
	m := userns.Map{{Start: own, Count: 1}}
	for _, r := range ranges {
		m = append(m, userns.Map{r}.Without(m).Without(userns.Map{{Start: 0, Count: 1}})...)
	}
	return m[:min(len(m), maxRanges)]
}

// GrantedIDs returns the IDs that the user holds now, without trying them.
func GrantedIDs(ctx context.Context) userns.IDs { return grantedIDs(ctx, CurrentUser(ctx)) }
