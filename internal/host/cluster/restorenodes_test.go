package cluster

import (
	"fmt"
	"strings"
	"testing"

	"kelp/internal/contract/snapshot"
	"kelp/internal/host/probe"
	"kelp/internal/host/sandbox/userns"
	"kelp/internal/host/state"
)

func TestWhereTheNodesOfASnapshotGo(t *testing.T) {
	addresses := restoreSetup(t)
	ids := userns.Map{{Start: 1000, Count: 1}, {Start: 100000, Count: 999}}
	s := &snapshot.Summary{
		Manifest: snapshot.Manifest{Node: "bob", Addresses: addresses, Parts: snapshot.Parts{Volumes: true}, Config: *readConfig(t, "taints: [{key: main, effect: NoSchedule}]")},
		Others: map[string]*snapshot.Contents{
			"cy": {HasFiles: true, Report: snapshot.Report{Machine: snapshot.Machine{SingleID: true}}}, "kelp": {}, "kelp-2": {},
		},
	}
	s.OtherNodes = []string{"cy", "gone", "kelp", "kelp-2"}
	for _, c := range []struct {
		options RestoreOptions
		nodes   int
		// want has each node's folder, name, IDs and taints, and then the Nodes that stay.
		want string
	}{
		{RestoreOptions{}, 0, "kelp:bob:1000:1 kelp-3:cy:1:0 kelp-4:kelp:1000:0 kelp-2:kelp-2:1000:0 [cy kelp kelp-2]"},
		{RestoreOptions{Elsewhere: []string{"cy", "gone"}}, 0, "kelp:bob:1000:1 kelp-3:kelp:1000:0 kelp-2:kelp-2:1000:0 [kelp kelp-2 cy gone]"},
		{RestoreOptions{Alone: true}, 0, "kelp:bob:1000:1 []"},
		{RestoreOptions{}, 3, "the snapshot has 4 nodes for this host"},
		{RestoreOptions{Elsewhere: []string{"bob"}}, 0, "bob saved the snapshot"},
	} {
		r, err := decideRestore(state.Cluster{Name: "kelp"}, s, Settings{Nodes: c.nodes}, c.options, probe.Capabilities{IDs: userns.IDs{UIDs: ids, GIDs: ids}})
		got := fmt.Sprint(err)
		if err == nil {
			got = ""
			for i, n := range r.nodes {
				got += fmt.Sprintf("%s:%s:%d:%d ", n.folder.Name, n.folder.NodeName(&n.record), n.record.Node.IDs.UIDs.Size(), len(r.nodes[0].record.Config.SettingsOf(i).Taints))
			}
			got += fmt.Sprint(r.expected)
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("with %+v: got %s, want %s", c.options, got, c.want)
		}
	}
}
