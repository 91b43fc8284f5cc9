package probe

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"kelp/internal/contract/config"
	"kelp/internal/host/sandbox/userns"
)

func TestProposedGrant(t *testing.T) {
	const users, grants = "root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:\nnfsnobody:x:4294967294:4294967294::/:\n", "bob:100000:65536\n"
	for name, c := range map[string]struct {
		files, listed map[string]string
		// unlisted are IDs for which the directory answers only when asked.
		unlisted userns.Range
		slow     bool
		first    uint64
		says     string
	}{
		"an ordinary host":   {first: 165536, says: "could not check IDs that only other hosts use"},
		"a group's grant":    {files: map[string]string{"/etc/subgid": "cy:300000:10"}, first: 300010},
		"a grant at the end": {files: map[string]string{"/etc/subgid": "cy:4294000000:10"}, first: 165536},
		"a high user":        {files: map[string]string{"/etc/passwd": "cy:x:200000:100::/:"}, first: aboveDirectories},
		"a high group":       {files: map[string]string{"/etc/group": "lab:x:2000200007:cy"}, first: aboveDirectories + 8},
		"a directory": {
			files:  map[string]string{"/etc/nsswitch.conf": "passwd: files [NOTFOUND=continue] sss # ldap\ngroup: files sss\nhosts: dns"},
			listed: map[string]string{"passwd": "cy:*:2000200001:2000200002::/:", "group": "lab:*:2000200003:"},
			first:  aboveDirectories + 4, says: "accounts and grants that sss does not list",
		},
		"a directory that lists nobody": {unlisted: userns.Range{Start: 200000, Count: 50000}, first: aboveDirectories},
		"and has the highest IDs": {
			files:    map[string]string{"/etc/nsswitch.conf": "passwd: ldap"},
			unlisted: userns.Range{Start: aboveDirectories + 1000, Count: 1000}, first: aboveDirectories + ampleIDs,
		},
		"a slow directory": {slow: true, first: aboveDirectories, says: "could not check all of this host's accounts (getent took too long)"},
	} {
		ctx, cancel := context.WithCancel(t.Context())
		sources := nameSources{
			read: func(path string) ([]byte, error) {
				if text := map[string]string{"/etc/passwd": users, "/etc/subuid": grants}[path] + c.files[path]; text != "" {
					return []byte(text), nil
				}
				return nil, os.ErrNotExist
			},
			getent: func(ctx context.Context, args ...string) (out []byte, _ error) {
				if c.slow {
					cancel()
				} else if len(args) == 1 {
					return []byte(c.listed[args[0]]), nil
				}
				for _, key := range args[1:] {
					if id, _ := strconv.ParseUint(key, 10, 32); id >= uint64(c.unlisted.Start) && id < c.unlisted.End() {
						out = fmt.Appendf(out, "someone:*:%d:\n", id)
					}
				}
				return out, ctx.Err()
			},
		}
		host := Capabilities{User: User{Name: "ann"}, Taken: sources.survey(ctx, TakenIDs{})}
		cancel()
		if got := host.MoreIDs(config.UserNamespaces{}); !strings.Contains(got, fmt.Sprintf(" ann:%d:%d ", c.first, ampleIDs)) || !strings.Contains(got, c.says) {
			t.Errorf("%s: got %q; want it to start at %d and say %q", name, got, c.first, c.says)
		}
	}
}

func TestAFreeRangeHoldsNoTakenID(t *testing.T) {
	random, found := rand.New(rand.NewPCG(1, 2)), 0
	for range 500 {
		var taken TakenIDs
		for range random.IntN(200) {
			taken.Accounts = append(taken.Accounts, userns.Range{Start: random.Uint32() >> random.IntN(16), Count: 1})
			taken.Grants = append(taken.Grants, userns.Range{Start: random.Uint32() / 4 * 3, Count: 1 + random.Uint32N(1<<24)})
		}
		count := uint64(1) << random.IntN(32)
		first, ok := taken.firstFree(count)
		if !ok {
			continue
		}
		found++
		end := uint64(first) + count
		if first < firstSubordinate || end >= 1<<32 || slices.ContainsFunc(slices.Concat(taken.Accounts, taken.Grants), func(r userns.Range) bool {
			return uint64(r.Start) < end && r.End() > uint64(first)
		}) {
			t.Fatalf("%d:%d is not free in %+v", first, count, taken)
		}
	}
	if found < 400 {
		t.Errorf("only %d of 500 hosts got a range", found)
	}
}
