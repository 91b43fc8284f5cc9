package cluster

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	"kelp/internal/config"
	"kelp/internal/host"
	"kelp/internal/net/addrs"
	"kelp/internal/snapshot"
	"kelp/internal/state"
	"kelp/internal/userns"
)

func TestDecideRestore(t *testing.T) {
	addresses, err := addrs.Choose(addrs.Plan{}, nil)
	if err != nil {
		t.Fatal(err)
	}
	grant := func(count uint32) host.Capabilities {
		m := userns.Map{{Start: 1000, Count: 1}}
		if count > 0 {
			m = append(m, userns.Range{Start: 100000, Count: count})
		}
		return host.Capabilities{IDs: userns.IDs{UIDs: m, GIDs: m}, FreeBytes: 1 << 30}
	}
	type summary = snapshot.Summary
	for name, c := range map[string]struct {
		change func(*summary)
		subIDs uint32
		// says is a part of the error if ids is 0, and else of the notes.
		says string
		ids  uint32
	}{
		"just enough IDs":   {func(s *summary) { s.UID.ID = 999 }, 999, "", 1000},
		"too few UIDs":      {func(s *summary) { s.UID = snapshot.Owner{ID: 1000, File: "/var/db"} }, 999, `"/var/db" uses UID 1000`, 0},
		"too few GIDs":      {func(s *summary) { s.GID.ID = 1009 }, 999, "10 more in /etc/subgid", 0},
		"to a single ID":    {func(s *summary) { s.UID.ID = 999 }, 0, "files are yours", 1},
		"from a single ID":  {func(s *summary) { s.SingleID = true }, 999, "single ID too", 1},
		"objects of one ID": {func(s *summary) { s.SingleID, s.Volumes, s.Claims = true, false, 2 }, 999, "claims (2) are empty", 1000},
		"other nodes":       {func(s *summary) { s.OtherNodes = []string{"b", "c"} }, 999, "without b, c", 1000},
		"host's settings":   {func(s *summary) { s.Config.Images.HostCredentials = true }, 999, "images.hostCredentials", 1000},
		"no room":           {func(s *summary) { s.Bytes = 2 << 30 }, 999, "needs 2048 MiB", 0},
		"newer Kubernetes":  {func(s *summary) { s.Kubernetes = "v1.999.0" }, 999, "upgrade kelp", 0},
		"node's name":       {func(s *summary) { s.Node = "../x" }, 999, "not valid", 0},
		"ranges":            {func(s *summary) { s.Addresses.IPv4.Pods = s.Addresses.IPv6.Pods }, 999, "network.podCIDR", 0},
	} {
		t.Run(name, func(t *testing.T) {
			s := &summary{Manifest: snapshot.Manifest{Node: "kelp", Addresses: addresses, Volumes: true}}
			c.change(s)
			r, notes, err := decideRestore(state.Cluster{Name: "kelp"}, s, Settings{}, grant(c.subIDs))
			said, ids := strings.Join(notes, "\n"), r.Node.IDs.UIDs.Size()
			if err != nil {
				said, ids = err.Error(), 0
			}
			if ids != c.ids || !strings.Contains(said, c.says) {
				t.Errorf("got %d IDs and %q, want %d and %q", ids, said, c.ids, c.says)
			}
		})
	}
}

func TestASnapshotOpensNothingOfTheHost(t *testing.T) {
	saved := config.Config{
		Mounts:       []config.Mount{{Host: "/home/user/.ssh", Node: "/keys"}},
		Images:       config.Images{HostCredentials: true},
		FeatureGates: map[string]bool{"Some": true},
		Network: config.Network{
			PublishAddress: netip.IPv4Unspecified(), HostLoopbackPorts: []uint16{22},
			DenyEgress: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")},
		},
	}
	want := []string{"images.hostCredentials", "mounts", "network.hostLoopbackPorts", "network.publishAddress"}
	if left := config.Changed(portable(saved), saved); !slices.Equal(left, want) {
		t.Errorf("left out %q, want %q", left, want)
	}
}
