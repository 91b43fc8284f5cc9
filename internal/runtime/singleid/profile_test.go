package singleid

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
)

func TestProfileKeepsWhatItForbids(t *testing.T) {
	someArgs := []specs.LinuxSeccompArg{{Op: specs.OpEqualTo, Value: 5}}
	for name, profile := range map[string]*specs.LinuxSeccomp{
		"allow list": {DefaultAction: specs.ActErrno, Syscalls: []specs.LinuxSyscall{
			{Names: []string{"read", "setgid"}, Action: specs.ActAllow},
			{Names: []string{"setreuid"}, Action: specs.ActAllow, Args: someArgs},
		}},
		"deny list": {DefaultAction: specs.ActLog, Syscalls: []specs.LinuxSyscall{
			{Names: []string{"setuid", "setns", "prctl"}, Action: specs.ActErrno},
			{Names: []string{"setreuid"}, Action: specs.ActKill, Args: someArgs},
		}},
	} {
		changed, err := intercepting(profile, true, "/socket")
		if err != nil {
			t.Fatal(err)
		}
		asked := changed.Syscalls[len(changed.Syscalls)-1].Names
		for call, want := range map[string]bool{"setgid": true, "setns": true, "setuid": false, "setreuid": false, "read": false} {
			if slices.Contains(asked, call) != want {
				t.Errorf("%s: the shim is asked about %s: %v", name, call, !want)
			}
		}
		if allows(changed, "setuid") || !allows(changed, "read") || allows(profile, "setns") {
			t.Errorf("%s: the rules changed: %+v", name, changed)
		}
		if err := checkMovable(profile); err == nil || !strings.Contains(err.Error(), "seccomp profile") {
			t.Errorf("%s: a profile that forbids a move: %v", name, err)
		}
	}
	if _, err := intercepting(&specs.LinuxSeccomp{ListenerPath: "/agent"}, true, "/socket"); err == nil {
		t.Error("a profile with a listener of its own was accepted")
	}
}

func TestHome(t *testing.T) {
	root, volume := t.TempDir(), t.TempDir()
	for _, err := range []error{
		os.Mkdir(root+"/etc", 0o755),
		os.WriteFile(root+"/users", []byte("app:x:7:7::/image:/bin/sh\n"), 0o644),
		os.Symlink("/users", root+"/etc/passwd"),
		os.WriteFile(volume+"/passwd", []byte("app:x:7:7::/volume:/bin/sh\n"), 0o644),
	} {
		if err != nil {
			t.Fatal(err)
		}
	}
	for _, c := range []struct {
		source, destination string
		uid                 uint32
		want                string
	}{
		{volume, "/etc/pass", 7, "/image"},
		{volume, "/data", 8, "/"},
		{volume, "/etc/", 7, "/volume"},
		{filepath.Join(volume, "passwd"), "/etc/passwd", 7, "/volume"},
	} {
		if got := home(root, []specs.Mount{{Type: "bind", Source: c.source, Destination: c.destination}}, c.uid); got != c.want {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}
