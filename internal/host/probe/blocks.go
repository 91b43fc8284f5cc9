package probe

import (
	"context"
	"fmt"
	"time"

	"kelp/internal/contract/config"
	"kelp/internal/contract/idblock"
	"kelp/internal/host/sandbox/userns"
)

// BlocksCheck names the check on pods' blocks of IDs.
const BlocksCheck = "pod IDs"

// Pool returns the blocks that a node with these IDs has for pods.
func Pool(ids userns.IDs, cfg config.UserNamespaces) idblock.Pool {
	lengths := func(m userns.Map) (all []uint32) {
		for _, r := range m {
			all = append(all, r.Count)
		}
		return all
	}
	return idblock.New(idblock.Node{UIDs: lengths(ids.UIDs), GIDs: lengths(ids.GIDs)}, cfg)
}

// ampleIDs give a full node's pods a block each.
const ampleIDs = 110 * config.DefaultIDsPerPod

// grantLine returns a line for /etc/subuid and /etc/subgid. Without a free range,
// it has a word in place of the first ID.
func (c Capabilities) grantLine(count uint64) (line string, complete bool) {
	// A smaller grant starts at the same ID, whose range the survey has sampled.
	first, ok := c.Taken.firstFree(max(count, ampleIDs))
	if !ok {
		return fmt.Sprintf("%s:FIRST-FREE-ID:%d", c.User, count), false
	}
	return fmt.Sprintf("%s:%d:%d", c.User, first, count), true
}

// FreeGrant returns IDs that nobody has, enough for a full node's pods.
func FreeGrant(ctx context.Context) (userns.Range, bool) {
	root := userns.Map{{Start: 0, Count: 1}}
	first, ok := startSurvey(ctx, User{}, userns.IDs{UIDs: root, GIDs: root})(30 * time.Second).firstFree(ampleIDs)
	return userns.Range{Start: first, Count: ampleIDs}, ok
}

func (c Capabilities) askForGrant(count uint64) string {
	line, _ := c.grantLine(count)
	return fmt.Sprintf("ask the admin to add the line %s to /etc/subuid and /etc/subgid (%s)", line, c.Taken.caveat())
}

// MoreIDs says what to ask the admin for so that a full node's pods get a block
// each, or a few blocks if they are large.
func (c Capabilities) MoreIDs(cfg config.UserNamespaces) string {
	return c.askForGrant(max(ampleIDs, 3*uint64(cfg.Size())))
}

// checkBlocks is no warning when there is no block, since most clusters need none.
func (c Capabilities) checkBlocks() Check {
	var cfg config.UserNamespaces
	if c.UsableIDs().Single() {
		return Check{BlocksCheck, OK, "none with a single ID, so pods with hostUsers: false are refused", ""}
	}
	if pool := Pool(c.IDs, cfg); len(pool) > 0 {
		return Check{BlocksCheck, OK, fmt.Sprintf("room for %d blocks of %d, one for each pod with hostUsers: false", len(pool), pool[0].Size), ""}
	}
	return Check{BlocksCheck, OK, "no room for a block, which a pod with hostUsers: false needs", c.MoreIDs(cfg)}
}
