package daemons

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/kubernetes/cmd/kubelet/app"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/component/client"
	"kelp/internal/node/daemons/nodeapi"
	"kelp/internal/node/kubelet"
)

// serveNodeAPI runs package nodeapi's server, which knows its callers as the
// kubelet does.
func serveNodeAPI(ctx context.Context, n *plan.Node, follower *nodeapi.Follower) error {
	s, err := kubelet.Settings(n)
	if err != nil {
		return err
	}
	api, err := client.New(nodefs.Kubelet)
	if err != nil {
		return err
	}
	auth, watchCA, err := app.BuildAuth(types.NodeName(n.Name), api, s.KubeletConfiguration)
	if err != nil {
		return err
	}
	watchCA(ctx.Done())
	return nodeapi.Server{Node: n, Auth: auth, CertFile: s.TLSCertFile, KeyFile: s.TLSPrivateKeyFile, Follower: follower}.Run(ctx)
}

// How long a start waits to learn which of the cluster's images it has missed, and for
// those images. After the second, only the pods that need one wait.
const (
	listTime    = 10 * time.Second
	catchUpTime = time.Minute
)

// awaitClosed waits for a channel, but no longer than limit.
func awaitClosed(ctx context.Context, c <-chan struct{}, limit time.Duration) {
	select {
	case <-c:
	case <-ctx.Done():
	case <-time.After(limit):
	}
}
