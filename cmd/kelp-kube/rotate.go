package main

import (
	"context"
	"fmt"
	"time"

	"kelp/internal/contract/plan"
	"kelp/internal/contract/rotation"
	"kelp/internal/node/controlplane/rekey"
	"kelp/internal/node/kubelet"
)

// rotate is rotation.Command.
func rotate(ctx context.Context, n *plan.Node, args []string) (notes []string, _ error) {
	switch {
	case len(args) == 1 && args[0] == rotation.RewriteSecrets:
		return rekey.RewriteSecrets(ctx)
	case len(args) == 1 && args[0] == rotation.Revoke:
		return rekey.Revoke(ctx)
	case len(args) == 2 && args[0] == rotation.RestartPods:
		since, err := time.Parse(time.RFC3339Nano, args[1])
		if err != nil {
			return nil, err
		}
		return kubelet.RestartTokenUsers(ctx, n, since)
	}
	return nil, fmt.Errorf("unknown arguments %q", args)
}
