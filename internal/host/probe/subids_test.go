package probe

import (
	"slices"
	"testing"

	"kelp/internal/host/sandbox/userns"
)

func TestSubordinateIDs(t *testing.T) {
	ann := User{UID: 1000, Name: "ann"}
	for name, c := range map[string]struct {
		user User
		text string
		want userns.Map
	}{
		"by name":         {ann, "bob:1:2\nann:100000:65536\nanna:5:5\n", userns.Map{{Start: 100000, Count: 65536}}},
		"by number":       {User{UID: 1000}, ":7:7\n1000:100000:65536", userns.Map{{Start: 100000, Count: 65536}}},
		"in order":        {ann, "ann:300:10\n1000:200:10\n", userns.Map{{Start: 300, Count: 10}, {Start: 200, Count: 10}}},
		"untidy":          {ann, "\ufeffann:300:10\r\n\r\n# ann:400:10\n", userns.Map{{Start: 300, Count: 10}}},
		"twice":           {ann, "ann:300:10\n1000:305:10\n", userns.Map{{Start: 300, Count: 10}, {Start: 310, Count: 5}}},
		"with the own ID": {ann, "ann:999:3\n", userns.Map{{Start: 999, Count: 1}, {Start: 1001, Count: 1}}},
		"with root":       {ann, "ann:0:3\n", userns.Map{{Start: 1, Count: 2}}},
		"malformed":       {ann, "ann:x:1\nann:1:0\nann:-1:5\nann:4294967290:10\nann:1\n", nil},
	} {
		got := newMap(c.user.UID, parseSubIDs(c.text, c.user.is))
		if got[0] != (userns.Range{Start: 1000, Count: 1}) || !slices.Equal(got[1:], c.want) {
			t.Errorf("%s: got %v, want the own ID and %v", name, got, c.want)
		}
	}
}

func TestTheFirstSourceOfGrantsInNsswitchCounts(t *testing.T) {
	for text, want := range map[string]bool{
		"": false, "passwd: sss files\n": false, "#subid: sss\n": false, "subid:\n": false, "subid: files sss\n": false,
		"passwd: files\r\nsubid:\tsss\r\n": true, "SUBID: sss files": true,
	} {
		if got := grantsAreElsewhere(text); got != want {
			t.Errorf("%q: got %v", text, got)
		}
	}
}
