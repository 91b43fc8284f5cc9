package snapshotpack

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
)

const claim = "lib/kelp/volumes/pvc-1"

func TestOnlyTheUsersFilesAreData(t *testing.T) {
	data := t.TempDir()
	root := filepath.Join(data, "lib/kelp/root")
	for _, file := range []string{root + "/kelp/list", root + "/etc/cni/net.d/10-kelp.conflist", data + "/log/pods/own", data + "/lib/kubelet/own"} {
		put(t, file, "the node's")
	}
	put(t, root+"/etc/hosts", "")
	put(t, root+"/mnt/mounted", "")
	check(t, os.Symlink("bin", root+"/sbin"))
	check(t, os.MkdirAll(root+"/data/empty", 0o755))
	holds := func(want ...string) {
		t.Helper()
		if got, err := VolumesWithData(data, []string{"/mnt/mounted"}); err != nil || !slices.Equal(got, want) {
			t.Errorf("got %q, want %q: %v", got, want, err)
		}
	}
	holds()
	for _, file := range []string{root + "/etc/app/conf", root + "/etc/other", data + "/log/app/log"} {
		put(t, file, "the user's")
	}
	put(t, root+"/data/touched", "")
	check(t, os.MkdirAll(filepath.Join(data, claim), 0o755))
	holds("/data", "/etc", "/var/"+claim, "/var/log/app")
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func put(t testing.TB, path, content string) {
	t.Helper()
	check(t, os.MkdirAll(filepath.Dir(path), 0o755))
	check(t, os.WriteFile(path, []byte(content), 0o644))
}
