package sandbox

import (
	"strings"
	"syscall"
	"testing"
)

func TestAKilledInitIsNamed(t *testing.T) {
	const killed, failed = syscall.WaitStatus(syscall.SIGKILL), syscall.WaitStatus(1 << 8)
	if err := ending(killed, "signal: killed"); !strings.HasPrefix(err.Error(), "the node's init ended (signal: killed)") {
		t.Errorf("killed: %v", err)
	}
	if err := ending(failed, "containerd did not start\a"); err.Error() != "containerd did not start" {
		t.Errorf("with last words: %q", err)
	}
}
