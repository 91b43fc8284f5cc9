package cgroup

import (
	"os"
	"testing"
	"testing/fstest"
)

func TestHoldsOnly(t *testing.T) {
	root := Dir(t.TempDir())
	err := os.CopyFS(string(root), fstest.MapFS{
		"alone/cgroup.procs": {Data: []byte("5\n")}, "alone/empty/cgroup.procs": {},
		"shared/cgroup.procs": {Data: []byte("5\n55\n")},
		// The kernel shows a process of another PID namespace as 0.
		"unseen/cgroup.procs": {Data: []byte("0\n5\n")},
		"above/cgroup.procs":  {Data: []byte("5\n")}, "above/a/b/cgroup.procs": {Data: []byte("6\n")},
	})
	if err != nil {
		t.Fatal(err)
	}
	for path, want := range map[string]bool{"alone": true, "shared": false, "unseen": false, "above": false} {
		if got := root.Sub(path).HoldsOnly(5); got != want {
			t.Errorf("%s: got %v, want %v", path, got, want)
		}
	}
}
