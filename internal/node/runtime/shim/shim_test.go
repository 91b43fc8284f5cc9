package shim

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/containerd/cgroups/v3"
)

// The library keeps what it first saw, so each case needs a process of its own.
func TestCgroupsAreHiddenOrTheShimRefuses(t *testing.T) {
	const variable = "KELP_TEST_FIRST_LOOK"
	if first := os.Getenv(variable); first != "" {
		t.Chdir(t.TempDir())
		if first == "upstream" {
			cgroups.Mode()
		}
		if err := hideCgroups(); (err == nil) != (first == "kelp") {
			t.Errorf("with the first look by %s: %v", first, err)
		}
		if _, err := os.Stat("/sys/fs/cgroup"); err != nil {
			t.Errorf("the shim has not kept its root: %v", err)
		}
		return
	}
	if said, err := exec.Command("unshare", "-Ur", "true").CombinedOutput(); err != nil {
		t.Skipf("it needs a user namespace: %v: %s", err, said)
	}
	for _, first := range []string{"kelp", "upstream"} {
		cmd := exec.Command("unshare", "-Ur", os.Args[0], "-test.v", "-test.run", t.Name())
		cmd.Env = append(os.Environ(), variable+"="+first)
		if said, err := cmd.CombinedOutput(); err != nil || !strings.Contains(string(said), "--- PASS") {
			t.Errorf("%v\n%s", err, said)
		}
	}
}
