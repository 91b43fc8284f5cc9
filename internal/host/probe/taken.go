package probe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"

	"kelp/internal/host/sandbox/userns"
)

// Whoever is granted an ID can act as its account, so a grant that kelp proposes
// must be clear of every ID that is in use.

const (
	// firstSubordinate is where useradd starts its grants.
	firstSubordinate = 100000
	// aboveDirectories is past the IDs that SSSD, FreeIPA and systemd give out by default.
	aboveDirectories = 2000200000
)

// TakenIDs is what the host could tell of the IDs in use. User and group IDs are
// not told apart, since one line grants both.
type TakenIDs struct {
	// Accounts are those of users and groups, and Grants the subordinate ones.
	Accounts, Grants []userns.Range
	// Services are the name services that the host asks beside its own files.
	Services []string
	// Unlisted says why the list of accounts is not whole, if kelp knows that it is not.
	Unlisted string
}

// nameSources are where the host keeps names, in a form that tests can replace.
type nameSources struct {
	read   func(path string) ([]byte, error)
	getent func(ctx context.Context, args ...string) ([]byte, error)
}

// A static program cannot ask a directory service, but the host's getent can.
var hostNames = nameSources{os.ReadFile, func(ctx context.Context, args ...string) ([]byte, error) {
	cmd := exec.CommandContext(ctx, "getent", args...)
	cmd.WaitDelay = 100 * time.Millisecond
	return cmd.Output()
}}

// startSurvey begins to find the IDs in use. Its result waits for at most
// patience, since listing a large directory can take minutes.
func startSurvey(ctx context.Context, u User, own userns.IDs) (result func(patience time.Duration) TakenIDs) {
	ctx, cancel := context.WithCancel(ctx)
	found := make(chan TakenIDs, 1)
	go func() {
		groups, _ := os.Getgroups()
		var t TakenIDs
		for _, id := range append(groups, int(u.UID), int(u.GID)) {
			t.Accounts = append(t.Accounts, userns.Range{Start: uint32(id), Count: 1})
		}
		t.Grants = slices.Concat(own.UIDs[1:], own.GIDs[1:])
		found <- hostNames.survey(ctx, t)
	}()
	return func(patience time.Duration) TakenIDs {
		defer cancel()
		defer time.AfterFunc(patience, cancel).Stop()
		return <-found
	}
}

// FinishSurvey gives a directory service more time than Probe did to list its accounts.
func (c *Capabilities) FinishSurvey(ctx context.Context) {
	if c.Taken.Unlisted == tooSlow {
		c.Taken = startSurvey(ctx, c.User, c.IDs)(30 * time.Second)
	}
}

const tooSlow = "getent took too long"

// survey adds to t what the sources say.
func (n nameSources) survey(ctx context.Context, t TakenIDs) TakenIDs {
	read := func(path string) string {
		text, err := n.read(path)
		if err != nil && !errors.Is(err, os.ErrNotExist) {
			t.Unlisted = err.Error()
		}
		return string(text)
	}
	t.Services = nameServices(read("/etc/nsswitch.conf"))
	t.Grants = append(t.Grants, parseSubIDs(read("/etc/subuid")+"\n"+read("/etc/subgid"), func(string) bool { return true })...)
	t.Accounts = append(t.Accounts, parseAccounts(read("/etc/passwd")+"\n"+read("/etc/group"))...)
	ask := func(keys ...string) (ids []userns.Range) {
		for _, database := range []string{"passwd", "group"} {
			out, err := n.getent(ctx, append([]string{database}, keys...)...)
			ids = append(ids, parseAccounts(string(out))...)
			const keyNotFound = 2
			if exit, ok := errors.AsType[*exec.ExitError](err); err != nil && ctx.Err() != nil {
				t.Unlisted = tooSlow
			} else if err != nil && (!ok || exit.ExitCode() != keyNotFound) {
				t.Unlisted = fmt.Sprintf("getent %s: %v", database, err)
			}
		}
		t.Accounts = append(t.Accounts, ids...)
		return ids
	}
	ask()
	// Many directories list nobody, and still answer for an ID.
	for tries := 0; tries < 8 && ctx.Err() == nil; tries++ {
		first, ok := t.firstFree(ampleIDs)
		proposed := userns.Range{Start: first, Count: ampleIDs}
		if !ok || !slices.ContainsFunc(ask(sample(proposed)...), func(r userns.Range) bool { return r.Start >= first && r.End() <= proposed.End() }) {
			return t
		}
		// Where a sample finds one account, there are more.
		t.Accounts = append(t.Accounts, proposed)
	}
	t.Unlisted = cmp.Or(t.Unlisted, "it found accounts in the ranges before this one")
	return t
}

// sample picks IDs all over a range, and more of them near its start.
func sample(r userns.Range) (ids []string) {
	for offset := uint32(0); offset < r.Count; offset += min(offset/2+1, r.Count/16) {
		ids = append(ids, strconv.FormatUint(uint64(r.Start+offset), 10))
	}
	return ids
}

// parseAccounts returns the IDs in lines of the passwd or group database.
func parseAccounts(text string) (ids []userns.Range) {
	for line := range strings.Lines(text) {
		f := strings.Split(strings.TrimSpace(line), ":")
		if len(f) < 3 {
			continue
		}
		numbers := f[2:3]
		if len(f) > 4 {
			numbers = f[2:4] // A user's group need not have a name.
		}
		for _, number := range numbers {
			ids = appendRange(ids, number, "1")
		}
	}
	return ids
}

// nameServices returns those in the text of nsswitch.conf that may hold IDs of other hosts.
func nameServices(text string) (services []string) {
	for line := range strings.Lines(text) {
		line, _, _ = strings.Cut(line, "#")
		database, list, _ := strings.Cut(line, ":")
		if !slices.Contains([]string{"passwd", "group", "subid"}, strings.TrimSpace(database)) {
			continue
		}
		for service := range strings.FieldsSeq(list) {
			if !strings.ContainsAny(service, "[=]") && !slices.Contains(append([]string{"files", "systemd", "compat"}, services...), service) {
				services = append(services, service)
			}
		}
	}
	return services
}

// firstFree returns the start of count free IDs. On a host whose accounts are all
// below the grants, that is after the last grant. Where accounts have higher IDs,
// or may have, the next new one would be nearby, so it is far above them.
func (t TakenIDs) firstFree(count uint64) (first uint32, ok bool) {
	// Some hosts have a nobody at the very end.
	const end = math.MaxUint32 - 1
	preferred := uint64(firstSubordinate)
	if len(t.Services) > 0 || t.Unlisted != "" || slices.ContainsFunc(t.Accounts, func(r userns.Range) bool { return r.Start >= firstSubordinate && r.Start < end }) {
		preferred = aboveDirectories
	} else {
		for _, r := range t.Grants {
			preferred = max(preferred, r.End())
		}
	}
	taken := slices.Concat(t.Accounts, t.Grants)
	slices.SortFunc(taken, func(a, b userns.Range) int { return cmp.Compare(a.Start, b.Start) })
	for _, start := range []uint64{preferred, firstSubordinate} {
		for _, r := range taken {
			if uint64(r.Start) < start+count {
				start = max(start, r.End())
			}
		}
		if start+count <= end {
			return uint32(start), true
		}
	}
	return 0, false
}

// caveat tells the admin what is left to check.
func (t TakenIDs) caveat() string {
	unchecked := "IDs that only other hosts use"
	if len(t.Services) > 0 {
		unchecked = fmt.Sprintf("accounts and grants that %s does not list, or %s", strings.Join(t.Services, " or "), unchecked)
	}
	if t.Unlisted != "" {
		return fmt.Sprintf("kelp could not check all of this host's accounts (%s), or %s", t.Unlisted, unchecked)
	}
	return "no account, group or grant that this host lists is in that range, but kelp could not check " + unchecked
}
