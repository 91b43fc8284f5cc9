package cluster

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/config"
	"kelp/internal/contract/snapshot"
	"kelp/internal/host/probe"
	"kelp/internal/host/sandbox/userns"
	"kelp/internal/host/state"
	"kelp/internal/sys/version"
)

// restoreSetup gives this kelp a Kubernetes, and returns a snapshot's addresses.
func restoreSetup(t *testing.T) addrs.Plan {
	built := version.Kubernetes
	version.Kubernetes = "v1.38.0"
	t.Cleanup(func() { version.Kubernetes = built })
	addresses, err := addrs.Choose(addrs.Plan{}, nil)
	if err != nil {
		t.Fatal(err)
	}
	return addresses
}

func TestDecideRestore(t *testing.T) {
	addresses := restoreSetup(t)
	grant := func(count uint32) probe.Capabilities {
		m := userns.Map{{Start: 1000, Count: 1}}
		if count > 0 {
			m = append(m, userns.Range{Start: 100000, Count: count})
		}
		return probe.Capabilities{IDs: userns.IDs{UIDs: m, GIDs: m}, FreeBytes: 1 << 30}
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
		"from a single ID":  {func(s *summary) { s.SingleID, s.HasFiles = true, true }, 999, "single ID too", 1},
		"one ID, no files":  {func(s *summary) { s.SingleID = true }, 999, "", 1000},
		"images left out":   {func(s *summary) { s.LoadedImages = []string{"app:1"} }, 999, "load these again: app:1", 1000},
		"foreign images":    {func(s *summary) { s.LoadedImages, s.Images, s.Architecture = []string{"app:1"}, true, "s390x" }, 999, "for s390x", 1000},
		"older Kubernetes":  {func(s *summary) { s.Kubernetes = "v1.36.0" }, 999, "cannot skip", 0},
		"no Kubernetes":     {func(s *summary) { s.Kubernetes = "" }, 999, "", 1000},
		"objects of one ID": {func(s *summary) { s.SingleID, s.Volumes, s.Claims = true, false, 2 }, 999, "claims (2) are empty", 1000},
		"other nodes":       {func(s *summary) { s.OtherNodes = []string{"b", "c"} }, 999, "without b, c", 1000},
		"host's settings":   {func(s *summary) { s.Config.Images.HostCredentials = true }, 999, "images.hostCredentials", 1000},
		"no room":           {func(s *summary) { s.Bytes = 2 << 30 }, 999, "needs 2048 MiB", 0},
		"newer Kubernetes":  {func(s *summary) { s.Kubernetes = "v1.999.0" }, 999, "upgrade kelp", 0},
		"node's name":       {func(s *summary) { s.Node = "../x" }, 999, "not valid", 0},
		"ranges":            {func(s *summary) { s.Addresses.IPv4.Pods = s.Addresses.IPv6.Pods }, 999, "network.podCIDR", 0},
	} {
		t.Run(name, func(t *testing.T) {
			s := &summary{Manifest: snapshot.Manifest{Node: "kelp", Addresses: addresses, Parts: snapshot.Parts{Volumes: true}}}
			c.change(s)
			s.Machine = snapshot.Machine{Architecture: s.Architecture, SingleID: s.SingleID}
			r, err := decideRestore(state.Cluster{Name: "kelp"}, s, Settings{}, RestoreOptions{}, grant(c.subIDs))
			said, ids := fmt.Sprint(err), uint32(0)
			if err == nil {
				said, ids = strings.Join(r.notes, "\n"), r.nodes[0].record.Node.IDs.UIDs.Size()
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

func readConfig(t *testing.T, text string) *config.Config {
	t.Helper()
	cfg, err := config.Read(strings.NewReader("apiVersion: kelp/v1\n"+text), "file", "/", "/")
	if err != nil {
		t.Fatal(err)
	}
	return &cfg
}

func TestAFileIsLaidOverTheSavedSettings(t *testing.T) {
	const (
		deny  = "network: {denyEgress: [192.0.2.0/24]}\n"
		gates = "featureGates: {A: true, B: true}\n"
		rest  = "etcd: {quotaMiB: 100}\nkubelet: {config: {maxPods: 50, logging: {verbosity: 2}}}\n"
	)
	saved := readConfig(t, deny+gates+rest+"images: {hostCredentials: true}")
	for _, c := range []struct{ file, want, note string }{
		{"nodes: 2", deny + gates + rest + "nodes: 2", "differ from it: images.hostCredentials;"},
		{"featureGates: {B: false, C: true}", deny + rest + "featureGates: {A: true, B: false, C: true}", "of the snapshot: featureGates.B]"},
		{"network: {denyEgress: [198.51.100.0/24]}", gates + rest + "network: {denyEgress: [198.51.100.0/24]}", "of the snapshot: network.denyEgress]"},
		{"network: {denyEgress: []}\netcd: {quotaMiB: 0}", gates + "kubelet: {config: {maxPods: 50, logging: {verbosity: 2}}}", "etcd.quotaMiB, network.denyEgress]"},
		{"network:\nkubelet: {config: {logging: {format: json}}}", deny + gates + strings.Replace(rest, "2}", "2, format: json}", 1), "sets them]"},
	} {
		got, notes, err := restoredSettings(state.Cluster{Name: "kelp"}, *saved, Settings{File: readConfig(t, c.file)})
		if wrong := config.Changed(got, *readConfig(t, c.want)); err != nil || len(wrong) > 0 || !strings.Contains(fmt.Sprint(notes), c.note) {
			t.Errorf("with %q, %q are wrong, and the notes are %q: %v", c.file, wrong, notes, err)
		}
	}
}

func TestARestoreNamesTheMountsThatItNeeds(t *testing.T) {
	has, lacks := t.TempDir(), t.TempDir()
	if err := os.WriteFile(filepath.Join(has, "policy"), nil, 0o600); err != nil {
		t.Fatal(err)
	}
	saved := []config.Mount{{Host: "/home/ann/audit", Node: "/audit", ReadOnly: true}}
	for _, c := range []struct{ setting, mount, want string }{
		{"apiServer: {flags: {audit-policy-file: /audit/policy}}", "", "add --mount /home/ann/audit:/audit:ro"},
		{"apiServer: {flags: {audit-policy-file: /audit/policy}}", has, "<nil>"},
		{"apiServer: {flags: {audit-policy-file: /audit/policy}}", lacks, "put it at " + lacks + "/policy"},
		{"apiServer: {flags: {audit-log-path: /audit/log}}", lacks, "<nil>"},
		{"apiServer: {flags: {audit-log-path: /audited/log}}", "", "<nil>"},
		{"apiServer: {flags: {tls-sni-cert-key: '/crt,/audit/key:name'}}", "", "names /audit/key"},
		{"scheduler: {flags: {config: /audit/policy}}", "", "scheduler.flags.config"},
		{"kubelet: {config: {staticPodPath: /audit}}", "", "kubelet.config.staticPodPath"},
	} {
		cfg := readConfig(t, c.setting)
		if c.mount != "" {
			cfg.Mounts = []config.Mount{{Host: c.mount, Node: "/audit"}}
		}
		if got := fmt.Sprint(checkNeededMounts(saved, *cfg)); !strings.Contains(got, c.want) {
			t.Errorf("%s, with %q: %s", c.setting, c.mount, got)
		}
	}
}
