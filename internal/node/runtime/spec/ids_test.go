package spec

import (
	"strings"
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
)

var (
	nodeMap  = []specs.LinuxIDMapping{{Size: 1}, {ContainerID: 1, HostID: 1, Size: 65536}}
	node     = IDs{nodeMap, nodeMap}
	smallMap = []specs.LinuxIDMapping{{HostID: 8192, Size: 4095}, {ContainerID: 65534, HostID: 12287, Size: 1}}
)

func TestCheckUser(t *testing.T) {
	for _, c := range []struct {
		user specs.User
		pod  []specs.LinuxIDMapping
		want string
	}{
		{user: specs.User{UID: 65536, GID: 65536}},
		{user: specs.User{UID: 65537}, want: "user 65537 (runAsUser, or the image's USER) is beyond the IDs of this node, which are 0-65536"},
		{user: specs.User{AdditionalGids: []uint32{5, 1 << 30}}, want: "group 1073741824"},
		{user: specs.User{UID: 65534, GID: 4094}, pod: smallMap},
		{user: specs.User{GID: 4095}, pod: smallMap, want: "the pod's user namespace, which are 0-4094 and 65534"},
	} {
		err := CheckUser(&specs.Spec{Process: &specs.Process{User: c.user}, Linux: &specs.Linux{UIDMappings: c.pod, GIDMappings: c.pod}}, node)
		if (err == nil) != (c.want == "") || (err != nil && !strings.Contains(err.Error(), c.want)) {
			t.Errorf("%+v: got %v, want %q", c.user, err, c.want)
		}
	}
}

func TestAllowPing(t *testing.T) {
	const key = "net.ipv4.ping_group_range"
	ownNet := []specs.LinuxNamespace{{Type: specs.NetworkNamespace}}
	for name, c := range map[string]struct {
		linux specs.Linux
		want  string
	}{
		"own network":    {specs.Linux{Namespaces: ownNet}, "0 65536"},
		"own users":      {specs.Linux{Namespaces: ownNet, GIDMappings: smallMap}, "0 65534"},
		"the pod's wish": {specs.Linux{Namespaces: ownNet, Sysctl: map[string]string{key: "1 0"}}, "1 0"},
		"node's network": {specs.Linux{}, ""},
	} {
		AllowPing(&specs.Spec{Linux: &c.linux, Annotations: map[string]string{"io.kubernetes.cri.container-type": "sandbox"}}, node)
		if got := c.linux.Sysctl[key]; got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}
