package host

import (
	"fmt"
	"math"
	"os"

	"kelp/internal/config"
	"kelp/internal/runtime/idpool"
	"kelp/internal/userns"
)

// BlocksCheck names the check on pods' blocks of IDs.
const BlocksCheck = "pod IDs"

// Pool returns the blocks that a node with these IDs has for pods.
func Pool(ids userns.IDs, cfg config.UserNamespaces) idpool.Pool {
	lengths := func(m userns.Map) (all []uint32) {
		for _, r := range m {
			all = append(all, r.Count)
		}
		return all
	}
	return idpool.New(idpool.Node{UIDs: lengths(ids.UIDs), GIDs: lengths(ids.GIDs)}, cfg)
}

// firstUngranted returns the first ID above every user's subordinate IDs.
func firstUngranted() uint64 {
	first := uint64(100000) // Where useradd starts.
	for _, file := range []string{"/etc/subuid", "/etc/subgid"} {
		text, _ := os.ReadFile(file)
		for _, r := range parseSubIDs(string(text), func(string) bool { return true }) {
			first = max(first, r.End())
		}
	}
	return first
}

// MoreIDs returns a line for /etc/subuid and /etc/subgid that gives a full
// node's pods a block each, or a few blocks if they are large.
func (c Capabilities) MoreIDs(cfg config.UserNamespaces) string {
	const pods = 110
	count := max(pods*config.DefaultIDsPerPod, 3*uint64(cfg.Size()))
	if c.FirstUngranted+count > math.MaxUint32 {
		return fmt.Sprintf("%s:FIRST-FREE-ID:%d", c.User, count)
	}
	return fmt.Sprintf("%s:%d:%d", c.User, c.FirstUngranted, count)
}

// checkBlocks is no warning when there is no block, since most clusters need none.
func (c Capabilities) checkBlocks() Check {
	var cfg config.UserNamespaces
	if c.UsableIDs().Single() {
		return Check{BlocksCheck, OK, "none with a single ID, so pods with hostUsers: false are refused", ""}
	}
	if blocks := len(Pool(c.IDs, cfg)); blocks > 0 {
		return Check{BlocksCheck, OK, fmt.Sprintf("room for %d blocks of %d, one for each pod with hostUsers: false", blocks, cfg.Size()), ""}
	}
	return Check{BlocksCheck, OK, fmt.Sprintf("no room for a block of %d, which a pod with hostUsers: false needs", cfg.Size()),
		"ask the admin to add the line " + c.MoreIDs(cfg) + " to /etc/subuid and /etc/subgid, or set userNamespaces.idsPerPod: 2048 in the config"}
}
