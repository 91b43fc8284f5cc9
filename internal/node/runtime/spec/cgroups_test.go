package spec

import (
	"encoding/json"
	"strings"
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
)

func TestFitCgroups(t *testing.T) {
	const linux = `{"cgroupsPath":"/p","resources":{"devices":[{"allow":false}],"memory":{"limit":1},
		"cpu":{"quota":2,"cpus":"3"},"pids":{"limit":4},"unified":{"memory.oom.group":"1"}}}`
	for controllers, want := range map[string]string{
		"":            `{}`,
		"memory pids": `{"resources":{"memory":{"limit":1},"cpu":{},"pids":{"limit":4},"unified":{"memory.oom.group":"1"}},"cgroupsPath":"/p"}`,
		"cpu":         `{"resources":{"cpu":{"quota":2}},"cgroupsPath":"/p"}`,
		"cpuset pids": `{"resources":{"cpu":{"cpus":"3"},"pids":{"limit":4}},"cgroupsPath":"/p"}`,
	} {
		var s specs.Spec
		if err := json.Unmarshal([]byte(linux), &s.Linux); err != nil {
			t.Fatal(err)
		}
		FitCgroups(&s, strings.Fields(controllers))
		if got, _ := json.Marshal(s.Linux); string(got) != want {
			t.Errorf("with %q:\n got %s\nwant %s", controllers, got, want)
		}
	}
}
