package delegation

import (
	"os"
	"path/filepath"
	"testing"

	"kelp/internal/sys/cgroup"
)

// tree makes ordinary folders that read like cgroups.
func tree(t *testing.T, files map[string]string) cgroup.Dir {
	t.Helper()
	root := cgroup.Dir(t.TempDir())
	for name, text := range files {
		path := string(root.Sub(name))
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	return root
}

func TestMayLeave(t *testing.T) {
	const slice, manager = "user.slice/user-7.slice/", "user.slice/user-7.slice/user@7.service/"
	root := tree(t, map[string]string{
		slice + "memory.max":                       "1000\n",
		slice + "session-1.scope/memory.max":       "max\n",
		slice + "session-1.scope/cpu.max":          "max 100000\n",
		slice + "session-1.scope/cpuset.cpus":      "\n",
		slice + "session-2.scope/cpuset.cpus":      "0-1\n",
		manager + "app.slice/small.scope/cpu.max":  "5000 100000\n",
		manager + "small.slice/memory.high":        "1000\n",
		manager + "app.slice/shell.scope/pids.max": "100\n",
	})
	for path, want := range map[string]bool{
		slice + "session-1.scope":                  true,
		manager + "app.slice/shell.scope":          true,
		slice + "session-2.scope":                  false,
		manager + "app.slice/small.scope":          false,
		manager + "small.slice/any.scope":          false,
		"user.slice/user-77.slice/session-3.scope": false,
		"system.slice/slurmstepd.scope/job_1":      false,
		".":                                        false,
	} {
		if got := mayLeave(root.Sub(path), 7); got != want {
			t.Errorf("%s: got %v, want %v", path, got, want)
		}
	}
}
