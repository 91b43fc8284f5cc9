package daemons

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/informers"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"kelp/internal/contract/config"
	"kelp/internal/contract/mixed"
	"kelp/internal/contract/mixed/mixedapi"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/addon/dns"
	"kelp/internal/node/component"
	"kelp/internal/node/component/client"
	"kelp/internal/node/kubelet"
	"kelp/internal/node/mixed/flannel"
	"kelp/internal/node/net/cni"
	"kelp/internal/node/net/policy"
	"kelp/internal/node/net/publish"
	"kelp/internal/sys/ready"
)

// mixedDNSPatience is short, since the cluster's DNS is not this node's to mend.
const mixedDNSPatience = 30 * time.Second

// registeredFile exists once the Node has, until the node stops.
const registeredFile = nodefs.Run + "/registered"

// runMixed is Run in a cluster that is not kelp's. That cluster brings DNS and
// storage, and every part here acts as the kubelet.
func runMixed(ctx context.Context, n *plan.Node, supervisor *ready.Pipe) error {
	began, startup := time.Now(), client.Startup{Pipe: supervisor, Patience: mixedDNSPatience}
	n = withMixedSettings(n)
	if err := flannel.ClaimAddress(n.Mixed.Address); err != nil {
		return err
	}
	settings, err := kubelet.Settings(n)
	if err != nil {
		return err
	}
	api, err := client.Mixed(n.Mixed.Cluster, settings.CertDirectory)
	if err != nil {
		return err
	}
	runKubelet, proxy, err := newComponents(ctx, n)
	if err != nil {
		return err
	}
	var noPolicy string
	if err := startup.Await(ctx, "the API server", func(ctx context.Context) (err error) {
		if err = mixedapi.CheckNetworkRights(ctx, api, n.Name); err == nil {
			noPolicy, err = mixedapi.PolicyCaveat(ctx, api)
		}
		return err
	}); err != nil {
		return err
	}
	if err := stayDeleted(ctx, api, n.Name); err != nil {
		return err
	}
	if err := kubelet.SettleLastRun(ctx, &client.Startup{Pipe: supervisor, Patience: mixedDNSPatience}, api, n); err != nil {
		return err
	}
	if err := mixedapi.CheckVersion(ctx, api); err != nil {
		startup.Caveat(err.Error())
	}

	parts, running := component.NewParts(ctx)
	factory := newInformers(api)
	if noPolicy == "" {
		parts.Go("network policy", func(ctx context.Context) error { return policy.Run(ctx, n, api, factory) })
	} else {
		startup.Caveat(noPolicy)
		watchOwnPods(factory, n.Name)
		parts.Go("pod admission", func(ctx context.Context) error {
			return cni.NodeState.ServeGate(ctx, func(context.Context, cni.Attachment) error { return nil })
		})
	}
	network := &flannel.Member{Node: n, API: api}
	parts.Go("kubelet", runKubelet)
	parts.Go("Flannel", func(ctx context.Context) error { return network.Run(ctx, factory) })
	parts.Go("port publishing", func(ctx context.Context) error { return publish.Run(ctx, n, api, factory) })
	err = awaitMixedNetwork(running, n, api, network, began, &startup)
	if err == nil {
		// Only now: it exits when the Node's address changes, and the last start's may differ.
		parts.Go("kube-proxy", proxy)
		err = awaitMixedDNS(running, n, settings.ClusterDNS, settings.ClusterDomain, began, &startup)
	}
	if err == nil {
		addChecks(n, api, supervisor)
		startup.Done()
	}
	return parts.Finish(ctx, err)
}

// awaitMixedNetwork returns once the node is on Flannel's network, and ready.
func awaitMixedNetwork(ctx context.Context, n *plan.Node, api kubernetes.Interface, network *flannel.Member, began time.Time, startup *client.Startup) error {
	if err := startup.Await(ctx, "Flannel's network", network.Check); err != nil {
		return err
	}
	if err := os.WriteFile(registeredFile, nil, 0o600); err != nil {
		return err
	}
	return startup.Await(ctx, "the node to be ready", func(ctx context.Context) error { return checkNode(ctx, api, n.Name, began) })
}

func awaitMixedDNS(ctx context.Context, n *plan.Node, servers []string, domain string, began time.Time, startup *client.Startup) error {
	if len(servers) == 0 {
		return nil
	}
	what := fmt.Sprintf("cluster DNS, which needs UDP port %d open between the hosts", n.Mixed.VXLANPort)
	return startup.AwaitOrWarn(ctx, what, func(ctx context.Context) error { return dns.CheckServer(ctx, servers[0], domain, began) })
}

// stayDeleted fails if the Node was deleted while the node ran. kube-proxy ends
// this process then, and the next kubelet would register anew, with another
// slice than its pods have. Those pods are the cluster's to replace, so they stop.
func stayDeleted(ctx context.Context, api kubernetes.Interface, name string) error {
	if _, err := os.Stat(registeredFile); err != nil {
		return nil
	}
	_, err := api.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return errors.Join(errors.New("its Node was deleted; kelp down and kelp up register it again"), kubelet.StopAbandonedPods(ctx))
	}
	return err
}

// withMixedSettings lays the cluster's settings between kelp's and the user's.
func withMixedSettings(original *plan.Node) *plan.Node {
	n, f := *original, original.Mixed
	under := func(user, defaults map[string]any) map[string]any {
		maps.Copy(defaults, user)
		return defaults
	}
	k := &n.Config.Kubelet
	k.Config = under(k.Config, map[string]any{
		"clusterDNS": f.DNS, "clusterDomain": f.Domain, "rotateCertificates": true,
		// As with kubeadm, it signs its own unless serverTLSBootstrap is set.
		"tlsCertFile": nil, "tlsPrivateKeyFile": nil,
	})
	k.Flags = k.Flags.With(config.Flags{
		"node-ip":     f.Address.String(),
		"node-labels": strings.TrimSuffix(mixed.Label+"=true,"+k.Flags["node-labels"], ","),
	})
	// The agent brings clients to the node's address on its own link.
	n.Config.KubeProxy.Config = under(n.Config.KubeProxy.Config, map[string]any{
		"nodePortAddresses": []netip.Prefix{netip.PrefixFrom(f.Address, 32), netip.PrefixFrom(n.IP(), 32)},
	})
	return &n
}

// watchOwnPods limits the factory to the pods that any kubelet may watch.
func watchOwnPods(factory informers.SharedInformerFactory, node string) {
	factory.InformerFor(&corev1.Pod{}, func(api kubernetes.Interface, resync time.Duration) cache.SharedIndexInformer {
		return coreinformers.NewFilteredPodInformer(api, metav1.NamespaceAll, resync, cache.Indexers{}, func(o *metav1.ListOptions) {
			o.FieldSelector = "spec.nodeName=" + node
		})
	})
}
