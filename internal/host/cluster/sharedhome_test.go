package cluster

import (
	"net/netip"
	"os"
	"slices"
	"testing"
	"time"

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/member"
	"kelp/internal/contract/pki"
	"kelp/internal/contract/plan"
	"kelp/internal/host/sandbox/userns"
	"kelp/internal/host/state"
)

func TestOnlyAClusterThatEndsTakesItsWorkers(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	addresses, err := addrs.Choose(wantedAddresses(state.Record{}.Config.Network), nil)
	check(err)
	data, err := os.OpenRoot(t.TempDir())
	check(err)
	defer data.Close()
	credentials, err := pki.Ensure(data, &plan.Node{Name: "kelp", Addresses: addresses}, time.Now())
	check(err)
	home := state.Home(t.TempDir())
	add := func(name string, joined *state.Joined) (state.Cluster, member.Member) {
		c, key, own := state.Cluster{Home: home, Name: name}, member.NewKey(), userns.Map{{Start: 1000, Count: 1}}
		check(os.MkdirAll(string(c.Node()), 0o700))
		check(c.Save(&state.Record{Addresses: addresses, CA: credentials.CA, Joined: joined, Node: state.NodeRecord{IDs: userns.IDs{UIDs: own, GIDs: own}}}))
		check(c.Node().SaveKey(key))
		return c, member.Member{Name: name, MeshKey: key.Public(), API: netip.MustParseAddrPort("192.0.2.1:20000")}
	}
	restored, inRestored := add("copy", nil)
	original, first := add("kelp", nil)
	worker, _ := add("worker", &state.Joined{Cluster: "kelp", Worker: true})
	check(worker.Node().Peers().Save([]member.Member{first}))
	for _, c := range []struct {
		what    string
		cluster state.Cluster
		members []member.Member
		want    []state.Cluster
	}{
		{"a restored copy", restored, []member.Member{inRestored}, nil},
		{"the only control-plane node", original, []member.Member{first}, []state.Cluster{worker}},
		{"one of two", original, []member.Member{first, inRestored}, nil},
		{"a node that has lost its list", original, nil, nil},
	} {
		check(c.cluster.Node().Peers().Save(c.members))
		if got := WorkersToDelete(c.cluster); !slices.Equal(got, c.want) {
			t.Errorf("%s would delete %v, want %v", c.what, got, c.want)
		}
	}
}
