package config

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"
	"unicode/utf16"
)

const header = "apiVersion: kelp/v1\n"

const sample = header + `kind: Cluster
mounts:
- host: ~/src
  readOnly: true
- {host: data, node: /data/in/}
network:
  podCIDR: 10.50.0.0/16
apiServer:
  port: 6443
  flags: &quiet
    v: 2
    profiling: false
scheduler:
  flags:
    <<: *quiet
    v: 3
kubelet:
  config:
    maxPods: 200
    evictionHard: {memory.available: 1Gi}
`

func read(text string) (Config, error) {
	return Read(strings.NewReader(text), "kelp.yaml", "/project", "/home/u")
}

func TestReadSample(t *testing.T) {
	got, err := read(sample)
	if err != nil {
		t.Fatal(err)
	}
	want := Config{
		Mounts:    []Mount{{"/home/u/src", "/home/u/src", true}, {"/project/data", "/data/in", false}},
		Network:   Network{Ranges: Ranges{PodCIDR: netip.MustParsePrefix("10.50.0.0/16")}},
		APIServer: APIServer{Port: 6443, Flags: Flags{"v": "2", "profiling": "false"}},
		Scheduler: Component{Flags: Flags{"v": "3", "profiling": "false"}},
		Kubelet:   Kubelet{Config: map[string]any{"maxPods": 200.0, "evictionHard": map[string]any{"memory.available": "1Gi"}}},
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
}

func TestVariantsReadAsTheCleanFile(t *testing.T) {
	want, _ := read(sample)
	var wide []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + sample)) {
		wide = append(wide, byte(unit), byte(unit>>8))
	}
	for name, text := range map[string]string{
		"CRLF":             strings.ReplaceAll(sample, "\n", "\r\n"),
		"BOM":              "\ufeff" + sample,
		"UTF-16":           string(wide),
		"blank lines":      strings.ReplaceAll(sample, "\n", "\n\n"),
		"comments":         "# mine\n" + strings.ReplaceAll(sample, "\n", " # note\n"),
		"document markers": "---\n" + sample + "---\n",
		"no last newline":  strings.TrimSpace(sample),
		"an empty section": sample + "images:\n",
	} {
		if got, err := read(text); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, %v", name, got, err)
		}
	}
}

func TestAMergeTakesAList(t *testing.T) {
	got, err := read(header + `apiServer: {flags: &a {v: first, a: a}}
scheduler: {flags: &b {v: second, b: b}}
kubelet:
  flags: {<<: [*a, *b], b: own}
  config: {free: {<<: [*a, *b], b: own}}
`)
	want := Kubelet{
		Flags:  Flags{"v": "first", "a": "a", "b": "own"},
		Config: map[string]any{"free": map[string]any{"v": "first", "a": "a", "b": "own"}},
	}
	if err != nil || !reflect.DeepEqual(got.Kubelet, want) {
		t.Errorf("got %+v, %v", got.Kubelet, err)
	}
}

func TestFaultsAreNamed(t *testing.T) {
	bomb := header + "kubelet:\n  config:\n    a0: &a0 [x, x, x, x, x, x, x, x, x, x]\n"
	for i := 1; i < 12; i++ {
		bomb += fmt.Sprintf("    a%d: &a%[1]d [%s]\n", i, strings.Repeat(fmt.Sprintf("*a%d, ", i-1), 10))
	}
	repeated := func(anchored string) string {
		return "kubelet: {config: {a: &a " + anchored + ", b: [" + strings.Repeat("*a, ", 2000) + "]}}\n" + header
	}
	for _, c := range []struct{ text, want string }{
		{"", "kelp.yaml: the file is empty"},
		{"mounts: []", "apiVersion: is required"},
		{"apiVersion: v1", `kelp.yaml:1: apiVersion: this kelp reads kelp/v1, not "v1"`},
		{"kind: Pod\napiVersion: v1\nspec: {}", `apiVersion: this kelp reads kelp/v1`},
		{"- a", "the file: want fields"},
		{header + "network: [", "kelp.yaml: not valid YAML"},
		{header + "network:\n\tdualStack: true", "line 3 is indented with a tab"},
		{"```yaml\n" + header + "```", "line 1 is a Markdown fence"},
		{header + "featureGates:\n  A:\n", "kelp.yaml:3: featureGates.A: has no value"},
		{header + "---\n" + header, "this is a second"},
		{header + "netwrok: {}", "kelp.yaml:2: netwrok: unknown field; the fields here are"},
		{header + "network:\n  podCidr: 10.0.0.0/16", "kelp.yaml:3: network.podCidr: unknown field; it is spelled podCIDR"},
		{header + "mounts: []\nmounts: []", "kelp.yaml:3: mounts: is given twice"},
		{header + "network: {podCIDR: 10.0.0.0}", `network.podCIDR: "10.0.0.0" is not a CIDR range`},
		{header + "network: {podCIDR: 10.0.0.1/16}", "has host bits set; the range is 10.0.0.0/16"},
		{header + "network: {podCIDR: 10.0.0.0/25}", "from /8 to /24"},
		{header + "network: {podCIDR: 127.0.0.0/16}", "which is reserved"},
		{header + "network: {podCIDR: 'fd00::/56'}", "go under network.ipv6"},
		{header + "network:\n  podCIDR: 10.0.0.0/8\n  serviceCIDR: 10.1.0.0/16", "kelp.yaml:4: network.serviceCIDR: 10.1.0.0/16 overlaps network.podCIDR"},
		{header + "apiServer: {port: 70000}", "apiServer.port: want a whole number from 0 to 65535"},
		{header + "apiServer: {port: 80.5}", "apiServer.port: want a whole number"},
		{header + "apiServer: {flags: {--v: 2}}", "without dashes"},
		{header + "featureGates: {A: maybe}", `featureGates.A: want true or false, not "maybe"`},
		{header + "mounts:\n- node: /x", "kelp.yaml:3: mounts[0]: host is required"},
		{header + "mounts: [{host: /x, node: /}]", "the node needs / for itself"},
		{header + "mounts: [{host: /x, node: /var/lib/etcd/member}]", "for itself"},
		{header + "mounts: [{host: /x}, {host: /y, node: /x}]", "two mounts are at /x"},
		{header + "kubelet: {config: {a: .inf}}", "not a finite number"},
		{header + "kubelet: {config: {a: " + strings.Repeat("[", 40) + strings.Repeat("]", 40) + "}}", "more than 32 levels"},
		{header + "kubelet: {config: &loop {a: *loop}}", "more than 32 levels"},
		{repeated(strings.Repeat("x", 10_000)), "or 16 MiB"},
		{repeated("{" + strings.Repeat("k: 1, ", 100) + "}"), "more than 100000 values"},
		{header + "kubelet: {config: {a: {<<: 3}}}", "kubelet.config.a: << wants fields"},
		{header + "mounts: [{host: ~}]", `write "~" in quotes`},
		{bomb, "more than 100000 values"},
		{header + strings.Repeat("#", MaxSize), "at most 1048576 bytes"},
	} {
		if _, err := read(c.text); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%.70q: got %v, want %q", c.text, err, c.want)
		}
	}
}

// Whatever a damaged file holds, it is refused by name or yields a config that
// is valid and survives being stored.
func TestDamagedFiles(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	const alphabet = " \n\t:-[]{}&*<!#\"'~0a/."
	accepted := 0
	for range 3000 {
		text := []byte(sample)
		for range 1 + random.IntN(3) {
			text[random.IntN(len(text))] = alphabet[random.IntN(len(alphabet))]
		}
		c, err := read(string(text))
		if err != nil {
			if !strings.HasPrefix(err.Error(), "kelp.yaml") {
				t.Fatalf("%q: the error does not name the file: %v", text, err)
			}
			continue
		}
		accepted++
		var stored Config
		if err := convert(c, &stored); err != nil || stored.Validate() != nil || len(Changed(c, stored)) > 0 {
			t.Fatalf("%q: does not survive being stored: %v, %v", text, err, Changed(c, stored))
		}
	}
	if accepted == 0 {
		t.Error("no damaged file was still valid, so storing was not tried")
	}
}

func TestChanged(t *testing.T) {
	before, _ := read(sample)
	after, _ := read(strings.NewReplacer("maxPods: 200", "maxPods: 20", "readOnly: true", "", "  podCIDR: 10.50.0.0/16", "  dualStack: true").Replace(sample))
	want := []string{"kubelet.config.maxPods", "mounts", "network.dualStack", "network.podCIDR"}
	if got := Changed(before, after); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestParseMount(t *testing.T) {
	for text, want := range map[string]string{
		"/a": "/a:/a", "/a:ro": "/a:/a:ro", "/a:/b": "/a:/b", "/a:/b:ro": "/a:/b:ro", "/a:/b:rw": "/a:/b",
		"ro": "/cwd/ro:/cwd/ro", "~/a b:/b": "/home/a b:/b",
		"": "", ":/b": "", "/a:": "", "/a:b": "", "/a:/b:/c": "", "/a:/b:RO": "",
	} {
		m, err := ParseMount(text)
		if m = m.Resolve("/cwd", "/home"); err == nil {
			err = m.Check()
		}
		if (err != nil) != (want == "") || (err == nil && m.String() != want) {
			t.Errorf("%q: got %v, %v; want %q", text, m, err, want)
		}
	}
}
