package daemons

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	componentbase "k8s.io/component-base/config/v1alpha1"
	"k8s.io/klog/v2"
	proxyv1alpha1 "k8s.io/kube-proxy/config/v1alpha1"
	"k8s.io/kubernetes/cmd/kube-proxy/app"
	utilflag "k8s.io/kubernetes/pkg/util/flag"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/component"
)

const proxyConfigFile = nodefs.Run + "/kube-proxy.json"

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
		ClientConnection: componentbase.ClientConnectionConfiguration{Kubeconfig: nodefs.Kubeconfig(nodefs.KubeProxy)},
		// By default a new Service can wait a second for its rules, and another for its endpoints'.
		NFTables: proxyv1alpha1.KubeProxyNFTablesConfiguration{MinSyncPeriod: metav1.Duration{Duration: 100 * time.Millisecond}},
		// It asks for no login, so pods are kept from it. Services' health checks need it to exist.
		HealthzBindAddress: "127.0.0.1",
		// Zero tells it to leave this alone; only the host's root may set it.
		OOMScoreAdj: new(int32(0)),
		Conntrack:   conntrackConfig(),
	}
}

// conntrackConfig leaves the table's size to the host's root. The timeouts are the
// node's own, and get upstream's defaults. Being liberal keeps a late segment from
// passing without NAT, and so from resetting its connection.
func conntrackConfig() proxyv1alpha1.KubeProxyConntrackConfiguration {
	c := proxyv1alpha1.KubeProxyConntrackConfiguration{MaxPerCore: new(int32(0)), TCPBeLiberal: true}
	// Old kernels hide these from a user namespace, and kube-proxy would not start.
	if err := unix.Access("/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_close_wait", unix.W_OK); err != nil {
		klog.ErrorS(err, "Cannot set conntrack's timeouts, so a half-closed connection through a Service may end after a quiet minute")
		c.TCPBeLiberal, c.TCPEstablishedTimeout, c.TCPCloseWaitTimeout = false, &metav1.Duration{}, &metav1.Duration{}
	}
	return c
}

func newKubeProxy(n *plan.Node) (run func(context.Context) error, err error) {
	c, err := component.Patch(proxyConfig(n), "kubeProxy", n.Config.KubeProxy.Config)
	if err != nil {
		return nil, err
	}
	data, err := json.Marshal(c)
	if err != nil {
		return nil, err
	}
	// The host's trial has shown that nftables works, which a version number cannot: RHEL 8 has backports.
	if err := os.Setenv("KUBE_PROXY_NFTABLES_SKIP_KERNEL_VERSION_CHECK", "1"); err != nil {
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
	if err == nil && c.MetricsBindAddress == "" {
		err = closeMetricsPort(o)
	}
	if err != nil {
		return nil, fmt.Errorf("kubeProxy.config: %w", err)
	}
	return o.Run, nil
}

// closeMetricsPort turns off the server that gives anyone on the node's loopback
// the metrics and settings of this whole process, the kubelet's among them. A file
// cannot say so, since an empty address there gets the default; but flags that are
// added once the file is loaded point into what was loaded.
func closeMetricsPort(o *app.Options) error {
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	o.AddFlags(flags)
	address, ok := flags.Lookup("metrics-bind-address").Value.(*utilflag.IPPortVar)
	if !ok {
		return errors.New("cannot turn off kube-proxy's metrics port")
	}
	*address.Val = ""
	return nil
}
