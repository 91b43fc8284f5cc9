package singleid

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
)

func TestAProfileThatForbidsAMoveIsNamed(t *testing.T) {
	profile := &specs.LinuxSeccomp{DefaultAction: specs.ActAllow, Syscalls: []specs.LinuxSyscall{{Names: []string{"prctl"}, Action: specs.ActErrno}}}
	if err := checkMovable(profile); err == nil || !strings.Contains(err.Error(), "prctl; allow it in the pod's seccomp profile") {
		t.Error(err)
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
