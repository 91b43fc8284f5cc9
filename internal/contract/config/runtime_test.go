package config

import (
	"strings"
	"testing"
)

func TestRuntimesAndDevices(t *testing.T) {
	pool := func(fields string) string { return "gvisor: {userNamespaceAnnotation: {" + fields + "}}" }
	c, err := read(header + pool("enabled: true") + "\nruntime: crun\ncdi: {devices: [nvidia.com/gpu=0:1], specDirs: [~/cdi]}")
	if p := c.GVisor.UserNamespaceAnnotation; err != nil || p.Size() != 65536 || p.Slots() != 1000 || c.CDI.SpecDirs[0] != "/home/u/cdi" {
		t.Errorf("got %+v, %v", c, err)
	}
	for text, want := range map[string]string{
		pool("uidBase: 100000"):                      "gidBase: is missing",
		pool("uidBase: 1000, gidBase: 100000"):       "uidBase: 1000 lies in the node's own first block",
		pool("uidBase: 100000, gidBase: 4290000000"): "gidBase: 1000 slots of 65536 IDs from 4290000000 overflow",
		pool("rangeSize: 1"):                         "rangeSize: 1 is not from",
		pool("poolSize: 70000"):                      "poolSize: 70000 is more than",
		"runtime: runsc":                             "runtime: is runc or crun",
		"cdi: {devices: [gpu]}":                      "cdi.devices[0]",
		"cdi: {devices: [a.b/c=d, a.b/c=d]}":         "listed twice",
	} {
		if _, err := read(header + text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want an error with %q", text, err, want)
		}
	}
}
