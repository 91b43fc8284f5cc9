package node

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/pflag"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	componentbase "k8s.io/component-base/config/v1alpha1"
	proxyv1alpha1 "k8s.io/kube-proxy/config/v1alpha1"
	"k8s.io/kubernetes/cmd/kube-proxy/app"

	"kelp/internal/kube/upstream"
	"kelp/internal/layout"
	"kelp/internal/plan"
)

const proxyConfigFile = layout.Run + "/kube-proxy.json"

func proxyConfig(n *plan.Node) *proxyv1alpha1.KubeProxyConfiguration {
	var pods []string
	for _, family := range n.Addresses.Families() {
		pods = append(pods, family.Pods.String())
	}
	return &proxyv1alpha1.KubeProxyConfiguration{
		TypeMeta:         metav1.TypeMeta{APIVersion: proxyv1alpha1.SchemeGroupVersion.String(), Kind: "KubeProxyConfiguration"},
		Mode:             "nftables",
		HostnameOverride: n.Name,
		ClusterCIDR:      strings.Join(pods, ","),
		ClientConnection: componentbase.ClientConnectionConfiguration{Kubeconfig: layout.Kubeconfig(layout.KubeProxy)},
		// By default a new Service can wait a second for its rules, and another for its endpoints'.
		NFTables: proxyv1alpha1.KubeProxyNFTablesConfiguration{MinSyncPeriod: metav1.Duration{Duration: 100 * time.Millisecond}},
		// Zero tells it to leave these alone; only the host's root may set them.
		OOMScoreAdj: new(int32(0)),
		Conntrack: proxyv1alpha1.KubeProxyConntrackConfiguration{
			MaxPerCore:            new(int32(0)),
			TCPEstablishedTimeout: &metav1.Duration{},
			TCPCloseWaitTimeout:   &metav1.Duration{},
		},
	}
}

func newKubeProxy(n *plan.Node) (run func(context.Context) error, err error) {
	c, err := upstream.Patch(proxyConfig(n), "kubeProxy", n.Config.KubeProxy.Config)
	if err != nil {
		return nil, err
	}
	data, err := json.Marshal(c)
	if err != nil {
		return nil, err
	}
	// Its options take a configuration only from a file.
	if err := os.WriteFile(proxyConfigFile, data, 0o600); err != nil {
		return nil, err
	}
	o := app.NewOptions()
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	o.AddFlags(flags)
	o.ConfigFile = proxyConfigFile
	if err = o.Complete(flags); err == nil {
		err = o.Validate()
	}
	if err != nil {
		return nil, fmt.Errorf("kubeProxy.config: %w", err)
	}
	return o.Run, nil
}
