package node

import (
	"context"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/kubernetes/cmd/kubelet/app"

	"kelp/internal/kube/client"
	"kelp/internal/kube/nodeapi"
	"kelp/internal/layout"
	"kelp/internal/plan"
)

// serveNodeAPI runs package nodeapi's server, which knows its callers as the
// kubelet does.
func serveNodeAPI(ctx context.Context, n *plan.Node) error {
	s, err := kubeletServer(n)
	if err != nil {
		return err
	}
	api, err := client.New(layout.Kubelet)
	if err != nil {
		return err
	}
	auth, watchCA, err := app.BuildAuth(types.NodeName(n.Name), api, s.KubeletConfiguration)
	if err != nil {
		return err
	}
	watchCA(ctx.Done())
	return nodeapi.Server{Node: n, Auth: auth, CertFile: s.TLSCertFile, KeyFile: s.TLSPrivateKeyFile}.Run(ctx)
}
