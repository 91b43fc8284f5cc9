// Package node runs the kubelet, kube-proxy and kelp's own node controllers in
// one process.
package node

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/record"

	"kelp/internal/addon/dns"
	"kelp/internal/addon/storage"
	"kelp/internal/kube/client"
	"kelp/internal/kube/upstream"
	"kelp/internal/layout"
	"kelp/internal/net/mesh/roster"
	"kelp/internal/net/policy"
	"kelp/internal/net/publish"
	"kelp/internal/plan"
	"kelp/internal/ready"
)

// Run runs the node until ctx ends. It reports ready once a pod can run and
// resolve names.
func Run(ctx context.Context, n *plan.Node, supervisor *ready.Pipe) error {
	if err := upstream.Prepare(n.Config.FeatureGates); err != nil {
		return err
	}
	if n.Foreign != nil {
		return runForeign(ctx, n, supervisor)
	}
	if err := client.WriteKubeconfigs(layout.Kubelet, layout.KubeProxy, layout.NodeAddons); err != nil {
		return err
	}
	api, err := client.New(layout.NodeAddons)
	if err != nil {
		return err
	}
	parts, running := upstream.NewParts(ctx)
	factory := newInformers(api)
	if n.Worker {
		err = relayAPI(running, n, api, supervisor, parts, factory)
	} else {
		err = awaitAPI(running, n, api, supervisor)
	}
	if err != nil {
		return parts.Finish(ctx, err)
	}
	began := time.Now()
	resolver, err := dns.Start(n)
	if err != nil {
		return err
	}
	kubelet, proxy, err := newComponents(ctx, n)
	if err != nil {
		return err
	}

	broadcaster := record.NewBroadcaster(record.WithContext(running))
	broadcaster.StartRecordingToSink(&typedcorev1.EventSinkImpl{Interface: api.CoreV1().Events("")})
	volumes := storage.Controller{
		Node: n.Name, Dir: layout.Volumes, API: api,
		Events: broadcaster.NewRecorder(scheme.Scheme, corev1.EventSource{Component: "kelp", Host: n.Name}),
	}

	parts.Go("kubelet", kubelet)
	parts.Go("DNS", resolver)
	parts.Go("node API", func(ctx context.Context) error { return serveNodeAPI(ctx, n) })
	parts.Go("storage", func(ctx context.Context) error { return volumes.Run(ctx, factory) })
	parts.Go("network policy", func(ctx context.Context) error { return policy.Run(ctx, n, api, factory) })
	parts.Go("port publishing", func(ctx context.Context) error { return publish.Run(ctx, n, api, factory) })
	parts.Go("mesh", func(ctx context.Context) error { return roster.Run(ctx, n, factory) })
	parts.Go("kube-proxy", func(ctx context.Context) error {
		// It would look for its node only once a second.
		if err := new(client.Startup).Await(ctx, "the node to register", func(ctx context.Context) error {
			_, err := api.CoreV1().Nodes().Get(ctx, n.Name, metav1.GetOptions{})
			return err
		}); err != nil {
			return err
		}
		return proxy(ctx)
	})
	return parts.Finish(ctx, awaitUsable(running, n, api, began, supervisor))
}

// newComponents reads the settings of upstream's two components, and starts neither.
func newComponents(ctx context.Context, n *plan.Node) (kubelet, proxy func(context.Context) error, err error) {
	if kubelet, err = newKubelet(ctx, n); err != nil {
		return nil, nil, err
	}
	proxy, err = newKubeProxy(n)
	return kubelet, proxy, err
}

// newInformers returns the caches that kelp's controllers share. None of them
// reads managed fields, which are much of an object.
func newInformers(api kubernetes.Interface) informers.SharedInformerFactory {
	return informers.NewSharedInformerFactoryWithOptions(api, 0, informers.WithTransform(func(obj any) (any, error) {
		if object, err := meta.Accessor(obj); err == nil && object.GetManagedFields() != nil {
			object.SetManagedFields(nil)
		}
		return obj, nil
	}))
}
