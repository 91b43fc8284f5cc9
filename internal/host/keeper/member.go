package keeper

import (
	"context"
	"fmt"
	"os"
	"time"

	"kelp/internal/contract/pki"
	"kelp/internal/host/join"
)

// askCluster gets a joined node the credentials that it cannot make itself. It
// fails only if the node cannot run without them.
func (k *keeper) askCluster(ctx context.Context, data *os.Root, ca []byte, patience time.Duration) error {
	paths, urgent := pki.Wanted(data, &k.launch.Plan, time.Now())
	if stale := pki.OfAnotherKey(data, &k.launch.Plan, pki.MemberKey(k.launch.Mesh.PrivateKey)); len(stale) > 0 {
		paths, urgent = append(paths, stale...), true
	}
	if len(paths) == 0 {
		return nil
	}
	if !urgent {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, patience)
		defer cancel()
	}
	err := k.fetchCredentials(ctx, data, ca, paths)
	if err == nil {
		return nil
	}
	err = fmt.Errorf("get the node's certificates: %w; it needs a new %s, which a control-plane node gives it once one is up", err, k.launch.Plan.Folder.OnHost(paths[0]))
	if urgent {
		return err
	}
	k.log.Print(err)
	return nil
}

func (k *keeper) fetchCredentials(ctx context.Context, data *os.Root, ca []byte, paths []string) error {
	members, err := k.launch.Mesh.Peers.Load()
	if err != nil {
		return err
	}
	key := pki.MemberKey(k.launch.Mesh.PrivateKey)
	cluster, err := join.NewMember(join.Servers(members), ca, key)
	if err != nil {
		return err
	}
	files, err := cluster.Credentials(ctx)
	if err != nil {
		return err
	}
	return pki.Accept(data, files, paths, key)
}
