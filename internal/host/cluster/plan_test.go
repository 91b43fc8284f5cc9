package cluster

import (
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"kelp/internal/contract/config"
	"kelp/internal/contract/member"
	"kelp/internal/contract/mixed"
	"kelp/internal/contract/plan"
	"kelp/internal/host/probe"
	"kelp/internal/host/sandbox/userns"
	"kelp/internal/host/state"
)

func usualHost() probe.Capabilities {
	ids := userns.Map{{Start: 1000, Count: 1}, {Start: 100000, Count: 65536}}
	return probe.Capabilities{
		User: probe.User{UID: 1000, GID: 1000}, IDs: userns.IDs{UIDs: ids, GIDs: ids},
		FreeBytes: 1 << 40, Limits: probe.Limits{OpenFiles: 1 << 20, Processes: 1 << 20},
	}
}

func withPods(cidr string) config.Config {
	return config.Config{Network: config.Network{Ranges: config.Ranges{PodCIDR: netip.MustParsePrefix(cidr)}}}
}

func wantError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want an error with %q", err, want)
	}
}

func TestDecideRecord(t *testing.T) {
	c := state.Cluster{Home: "/state", Name: "dev"}
	vpn := []netip.Prefix{netip.MustParsePrefix("10.50.0.0/15")}
	_, err := decideRecord(c, nil, withPods("10.48.0.0/14"), usualHost(), vpn)
	wantError(t, err, "network.podCIDR: 10.48.0.0/14 overlaps 10.50.0.0/15")

	first, err := decideRecord(c, nil, withPods("10.50.0.0/16"), usualHost(), vpn)
	if notes := overlapNotes(first.Addresses, vpn); err != nil || len(notes) != 1 {
		t.Fatalf("a part of a wider route: %v, notes %q", err, notes)
	}
	if again, err := decideRecord(c, &first, config.Config{}, usualHost(), nil); err != nil || !reflect.DeepEqual(again, first) {
		t.Errorf("with the range left out: %+v, %v", again, err)
	}
	_, err = decideRecord(c, &first, withPods("10.60.0.0/16"), usualHost(), nil)
	wantError(t, err, "network.podCIDR: it is 10.50.0.0/16, and cannot change")
	_, err = decideRecord(c, &first, config.Config{Network: config.Network{DualStack: true}}, usualHost(), nil)
	wantError(t, err, "kelp --name dev delete")

	moved := usualHost()
	moved.IDs.GIDs = userns.Map{{Start: 1000, Count: 1}, {Start: 200000, Count: 65536}}
	_, err = decideRecord(c, &first, config.Config{}, moved, nil)
	wantError(t, err, "100000:65536")

	noOverlays := usualHost()
	noOverlays.Inside.Overlay = "invalid argument"
	_, err = decideRecord(c, &first, config.Config{}, noOverlays, nil)
	wantError(t, err, "overlays, which no longer work")
}

func TestSettingsReplaceOnlyWhatTheyName(t *testing.T) {
	c := state.Cluster{Home: state.Home(t.TempDir()), Name: "dev"}
	at := func(node string) []config.Mount { return []config.Mount{{Host: os.TempDir(), Node: node}} }
	earlier := withPods("10.50.0.0/16")
	earlier.Mounts = at("/old")
	for want, s := range map[string]Settings{
		"":                       {},
		"mounts":                 {Mounts: at("/flag")},
		"network.publishAddress": {PublishAddress: netip.IPv4Unspecified()},
		"mounts network.podCIDR": {File: &config.Config{}},
	} {
		got, err := s.apply(c, earlier)
		if changed := strings.Join(config.Changed(earlier, got), " "); err != nil || changed != want {
			t.Errorf("changed %q, %v; want %q", changed, err, want)
		}
	}
	if got, err := (Settings{File: &config.Config{Mounts: at("/file")}, Mounts: at("/flag")}).apply(c, earlier); err != nil || len(got.Mounts) != 2 {
		t.Errorf("a file and a flag: %v, %v", got.Mounts, err)
	}

	link := filepath.Join(t.TempDir(), "link")
	if err := os.Symlink(string(c.Home), link); err != nil {
		t.Fatal(err)
	}
	_, err := Settings{Mounts: []config.Mount{{Host: link, Node: "/x"}}}.apply(c, earlier)
	wantError(t, err, "kelp's own state")
	_, err = Settings{}.apply(c, config.Config{Mounts: []config.Mount{{Host: link + "/gone", Node: "/x"}}})
	wantError(t, err, "from the last start")
}

type notes []string

func (*notes) Step(string) func() { return func() {} }
func (n *notes) Note(text string) { *n = append(*n, text) }

func TestATakenPort(t *testing.T) {
	l, err := net.Listen("tcp4", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	taken := l.Addr().(*net.TCPAddr).AddrPort().Port()
	var said notes
	wantError(t, choosePort(&state.Record{}, config.Config{APIServer: config.APIServer{Port: taken}}, hostAddress{}, &said), "apiServer.port")
	r := state.Record{APIPort: taken}
	if err := choosePort(&r, config.Config{}, hostAddress{}, &said); err != nil || r.APIPort == taken || len(said) != 1 {
		t.Errorf("port %d, %v, notes %q", r.APIPort, err, said)
	}
}

func TestPlanFollowsTheRecord(t *testing.T) {
	c := state.Cluster{Home: "/state", Name: "dev"}
	api := netip.MustParseAddrPort("192.0.2.1:20000")
	members := []member.Member{{Index: 0, API: api}, {Index: 1}, {Index: 2, API: api}}
	for _, want := range []struct {
		joined  *state.Joined
		role    plan.Role
		worker  bool
		cluster string
	}{
		{nil, plan.First, false, "dev"},
		{&state.Joined{Cluster: "far", Index: 2}, plan.ControlPlane, false, "far"},
		{&state.Joined{Cluster: "far", Index: 1, Worker: true}, plan.Worker, true, "far"},
		{&state.Joined{Cluster: "near", Index: 1, Worker: true, Parent: "near"}, plan.Sibling, true, "near"},
		{&state.Joined{Cluster: "https://api.test", Index: 1, Worker: true, Mixed: &mixed.Cluster{}}, plan.MixedWorker, true, "dev"},
	} {
		r, err := decideRecord(c, nil, config.Config{}, usualHost(), nil)
		if err != nil {
			t.Fatal(err)
		}
		r.Joined = want.joined
		n := planNode(c, &r, config.Config{}, usualHost(), surroundings{members: members})
		if n.Role != want.role || n.Role.IsWorker() != want.worker || n.Role.HasJoined() != (want.joined != nil) || n.Cluster != want.cluster {
			t.Errorf("%+v gives the role %q in the cluster %q", want.joined, n.Role, n.Cluster)
		}
		if want.joined != nil && n.Index != want.joined.Index || n.Name != "dev" || n.UIDs != 65537 || n.WasUp || !slices.Equal(n.Servers, []int{0, 2}) {
			t.Errorf("%+v gives the plan %+v", want.joined, n)
		}
	}
}
