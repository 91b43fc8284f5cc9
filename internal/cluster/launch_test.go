package cluster

import (
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"kelp/internal/config"
	"kelp/internal/host"
	"kelp/internal/plan"
	"kelp/internal/state"
	"kelp/internal/userns"
)

func usualHost() host.Capabilities {
	ids := userns.Map{{Start: 1000, Count: 1}, {Start: 100000, Count: 65536}}
	return host.Capabilities{
		User: host.User{UID: 1000, GID: 1000}, IDs: userns.IDs{UIDs: ids, GIDs: ids},
		FreeBytes: 1 << 40, Limits: host.Limits{OpenFiles: 1 << 20, Processes: 1 << 20},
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

func TestDecide(t *testing.T) {
	c := state.Cluster{Home: "/state", Name: "dev"}
	vpn := []netip.Prefix{netip.MustParsePrefix("10.50.0.0/15")}
	_, err := decide(c, nil, withPods("10.48.0.0/14"), usualHost(), vpn)
	wantError(t, err, "network.podCIDR: 10.48.0.0/14 overlaps 10.50.0.0/15")

	first, err := decide(c, nil, withPods("10.50.0.0/16"), usualHost(), vpn)
	if notes := overlapNotes(first.Addresses, vpn); err != nil || len(notes) != 1 {
		t.Fatalf("a part of a wider route: %v, notes %q", err, notes)
	}
	if again, err := decide(c, &first, config.Config{}, usualHost(), nil); err != nil || !reflect.DeepEqual(again, first) {
		t.Errorf("with the range left out: %+v, %v", again, err)
	}
	_, err = decide(c, &first, withPods("10.60.0.0/16"), usualHost(), nil)
	wantError(t, err, "network.podCIDR: it is 10.50.0.0/16, and cannot change")
	_, err = decide(c, &first, config.Config{Network: config.Network{DualStack: true}}, usualHost(), nil)
	wantError(t, err, "kelp --name dev delete")

	moved := usualHost()
	moved.IDs.GIDs = userns.Map{{Start: 1000, Count: 1}, {Start: 200000, Count: 65536}}
	_, err = decide(c, &first, config.Config{}, moved, nil)
	wantError(t, err, "100000:65536")

	noOverlays := usualHost()
	noOverlays.Inside.Overlay = "invalid argument"
	_, err = decide(c, &first, config.Config{}, noOverlays, nil)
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

func TestNodeHosts(t *testing.T) {
	record, _ := decide(state.Cluster{}, nil, config.Config{}, usualHost(), nil)
	got := nodeHosts(&plan.Node{Name: "dev", Addresses: record.Addresses},
		"127.0.0.1 localhost\r\n192.0.2.5\tregistry reg # mine\r\n0.0.0.0 ads.example\n\nff02::1 all\njunk line\n")
	if want := "127.0.0.1 localhost\n::1 localhost\n10.97.0.10 dev\n192.0.2.5 registry reg\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
