package cluster

import (
	"net/netip"
	"os"
	"strings"
	"testing"

	"kelp/internal/contract/member"
	"kelp/internal/host/state"
)

func TestALostKeyIsReplacedOnlyWhereThatWorks(t *testing.T) {
	api := netip.MustParseAddrPort("192.0.2.1:20000")
	self, other := member.Member{Name: "a", API: api}, member.Member{Name: "b", API: api}
	joined := func(j state.Joined) *state.Record { return &state.Record{Joined: &j} }
	for name, c := range map[string]struct {
		record  *state.Record
		members []member.Member
		token   bool
		// These are in the refusal. With none, the key is replaced, and lost says whether with a note.
		ifMissing, ifDamaged string
		lost                 bool
	}{
		"a new cluster":           {ifDamaged: "remove it"},
		"a first node":            {record: &state.Record{}, members: []member.Member{self}, ifDamaged: "remove it", lost: true},
		"a first node of several": {record: &state.Record{}, members: []member.Member{self, other}, ifMissing: "join anew", ifDamaged: "join anew"},
		"a joined control plane":  {record: joined(state.Joined{}), token: true, ifMissing: "join anew", ifDamaged: "join anew"},
		"a worker":                {record: joined(state.Joined{Worker: true}), ifMissing: "or run kubectl delete node a", ifDamaged: "remove it, run kubectl delete node a"},
		"a worker with a token":   {record: joined(state.Joined{Worker: true}), token: true, ifDamaged: "remove it", lost: true},
		"a sibling":               {record: joined(state.Joined{Worker: true, Parent: "p"}), token: true, ifDamaged: "remove it", lost: true},
	} {
		ms := &membership{c: state.Cluster{Home: state.Home(t.TempDir()), Name: "a"}, members: c.members}
		if c.token {
			ms.joining = &Joining{}
		}
		file := ms.c.Node().KeyFile()
		expect := func(refusal string) {
			t.Helper()
			err := ms.findKey(c.record)
			if refusal == "" && (err != nil || ms.lostKey != c.lost) || refusal != "" && (err == nil || !strings.Contains(err.Error(), file) || !strings.Contains(err.Error(), refusal)) {
				t.Errorf("%s: got %v, with lostKey %v; want %q", name, err, ms.lostKey, refusal)
			}
		}
		expect(c.ifMissing)
		if err := os.MkdirAll(string(ms.c.Node()), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(file, []byte("short"), 0o600); err != nil {
			t.Fatal(err)
		}
		expect(c.ifDamaged)
	}
}
