package hostfiles

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"kelp/internal/contract/config"
	"kelp/internal/contract/nodefs"
)

// device is a config that asks for one device with these edits.
func device(t *testing.T, edits string) config.Config {
	dir := t.TempDir()
	spec := "cdiVersion: 0.7.0\nkind: example.com/thing\ndevices:\n- {name: other, containerEdits: {deviceNodes: [{path: /dev/full}]}}\n- {name: one, containerEdits: " + edits + "}"
	if err := os.WriteFile(filepath.Join(dir, "thing.yaml"), []byte(spec), 0o644); err != nil {
		t.Fatal(err)
	}
	return config.Config{CDI: config.CDI{SpecDirs: []string{dir}, Devices: []string{"example.com/thing=one"}}}
}

func withoutZones(mounts []config.Mount) []config.Mount {
	return slices.DeleteFunc(mounts, func(m config.Mount) bool { return m.Host == "/usr/share/zoneinfo" && m.ReadOnly })
}

func TestTheDefaultIsOnlyTimeZones(t *testing.T) {
	if s, err := For(config.Config{Runtime: config.Runc}); err != nil || len(withoutZones(s.Mounts))+len(s.Files) > 0 {
		t.Fatalf("got %+v, %v", s, err)
	}
}

func TestADeviceBringsOnlyItsOwnFiles(t *testing.T) {
	s, err := For(device(t, `{deviceNodes: [{path: /dev/thing, hostPath: /dev/zero}], additionalGids: [44],
	  mounts: [{hostPath: /etc/passwd, containerPath: /x, options: [ro, bind]}]}`))
	borrowed := nodefs.HostFiles + "/ro/etc/passwd"
	want := []config.Mount{{Host: "/dev/zero", Node: "/dev/thing"}, {Host: "/etc/passwd", Node: borrowed, ReadOnly: true}}
	if err != nil || !slices.Equal(withoutZones(s.Mounts), want) {
		t.Fatalf("got %v, %v; want %v", s.Mounts, err, want)
	}
	spec := string(s.Files["/etc/cdi/kelp-0.json"].Data)
	for text, want := range map[string]bool{borrowed: true, "/dev/thing": true, "/dev/zero": false, "other": false, "44": false} {
		if strings.Contains(spec, text) != want {
			t.Errorf("want %q in the node's spec: %v\n%s", text, want, spec)
		}
	}
}

func TestRefusals(t *testing.T) {
	covered := device(t, "{hooks: [{hookName: createContainer, path: /usr/bin/env}]}")
	covered.Mounts = []config.Mount{{Host: "/srv", Node: "/usr/local"}}
	t.Setenv("PATH", t.TempDir())
	for want, cfg := range map[string]config.Config{
		"is not a device":          device(t, "{deviceNodes: [{path: /dev/thing, hostPath: /etc/passwd}]}"),
		"/dev/absent: no such":     device(t, "{deviceNodes: [{path: /dev/absent}]}"),
		"is not in /dev":           device(t, "{deviceNodes: [{path: /dev/../etc/thing, hostPath: /dev/zero}]}"),
		"does not start with /":    device(t, "{mounts: [{hostPath: lib, containerPath: /x}]}"),
		"thing.yaml":               device(t, "{unknownField: 1}"),
		"crun is not on your PATH": {Runtime: config.Crun},
		"mount it at another path": covered,
	} {
		if _, err := For(cfg); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}
