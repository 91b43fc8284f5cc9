// Package peers brings the programs that bench/net/peers.sh fetched to the test hosts.
package peers

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"

	"kelp/test/testhost"
)

// Share copies the folder to where every host sees it, and returns what goes
// before a program's name there.
func Share(ctx context.Context, folder string, n *testhost.Network) (prefix string, err error) {
	shared := filepath.Join(n.Dir(), "peers")
	if out, err := exec.CommandContext(ctx, "cp", "-r", folder, shared).CombinedOutput(); err != nil {
		return "", fmt.Errorf("copy the peers: %s", out)
	}
	return shared + "/bin/", nil
}
