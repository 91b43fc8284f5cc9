package backup

import (
	"context"
	"fmt"

	clientv3 "go.etcd.io/etcd/client/v3"

	"kelp/internal/contract/login"
)

// endLogins removes a restored cluster's logins, since any of them may have been revoked after the save.
func endLogins(ctx context.Context, etcd *clientv3.Client) error {
	if _, err := etcd.Delete(ctx, "/registry/clusterroles/"+login.Prefix, clientv3.WithPrefix()); err != nil {
		return fmt.Errorf("end the snapshot's logins: %w", err)
	}
	return nil
}
