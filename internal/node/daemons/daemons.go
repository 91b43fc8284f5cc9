// Package daemons runs the kubelet, kube-proxy and kelp's own node controllers in
// one process.
package daemons

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/record"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/addon/advice"
	"kelp/internal/node/addon/dns"
	"kelp/internal/node/addon/storage"
	"kelp/internal/node/component"
	"kelp/internal/node/component/client"
	"kelp/internal/node/daemons/nodeapi"
	"kelp/internal/node/kubelet"
	"kelp/internal/node/net/connect"
	"kelp/internal/node/net/policy"
	"kelp/internal/node/net/publish"
	"kelp/internal/node/net/roster"
	"kelp/internal/sys/idle"
	"kelp/internal/sys/ready"
)

// Run runs the node until ctx ends. It reports ready once a pod can run and
// resolve names.
func Run(ctx context.Context, n *plan.Node, supervisor *ready.Pipe) error {
	if err := component.Prepare(n.Config.FeatureGates); err != nil {
		return err
	}
	tried := kubelet.StartTrials(ctx, n)
	if n.Role.IsMixed() {
		if err := tried(); err != nil {
			return err
		}
		return runMixed(ctx, n, supervisor)
	}
	if err := client.WriteKubeconfigs(nodefs.Kubelet, nodefs.KubeProxy, nodefs.NodeAddons); err != nil {
		return err
	}
	api, err := client.New(nodefs.NodeAddons)
	if err != nil {
		return err
	}
	parts, running := component.NewParts(ctx)
	factory := newInformers(api)
	if n.Role.IsWorker() {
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
	runKubelet, proxy, err := newComponents(ctx, n)
	if err != nil {
		return err
	}
	if err := tried(); err != nil {
		return err
	}

	broadcaster := record.NewBroadcaster(record.WithContext(running))
	broadcaster.StartRecordingToSink(&typedcorev1.EventSinkImpl{Interface: api.CoreV1().Events("")})
	events := broadcaster.NewRecorder(scheme.Scheme, corev1.EventSource{Component: "kelp", Host: n.Name})
	volumes := storage.Controller{
		Node: n.Name, ControlPlane: !n.Role.IsWorker(), HasPeers: n.Member != nil,
		Dir: nodefs.Volumes, SharedDir: nodefs.SharedVolumes, SharedID: n.SharedFolderID, API: api, Events: events,
	}

	follower, err := nodeapi.NewFollower(n, factory)
	if err != nil {
		return err
	}
	supervisor.AddCheck("the cluster's images", follower.Check)

	parts.Go("images", follower.Run)
	parts.Go("the registry's copies", follower.ServeReplicas)
	parts.Go("kubelet", func(ctx context.Context) error {
		awaitClosed(ctx, follower.Listed, listTime)
		return runKubelet(ctx)
	})
	parts.Go("announcement", func(ctx context.Context) error {
		if err := kubelet.AnnounceStart(ctx, n); err != nil {
			return err
		}
		<-ctx.Done()
		return nil
	})
	parts.Go("DNS", func(ctx context.Context) error { return resolver.Run(ctx, api, events) })
	parts.Go("node API", func(ctx context.Context) error { return serveNodeAPI(ctx, n, follower) })
	parts.Go("storage", func(ctx context.Context) error { return volumes.Run(ctx, factory) })
	parts.Go("advice", func(ctx context.Context) error { return advice.Run(ctx, n, factory, events) })
	parts.Go("network policy", func(ctx context.Context) error { return policy.Run(ctx, n, api, factory) })
	parts.Go("connected programs", func(ctx context.Context) error { return connect.Run(ctx, n, factory) })
	parts.Go("port publishing", func(ctx context.Context) error { return publish.Run(ctx, n, api, factory) })
	parts.Go("mesh", func(ctx context.Context) error { return roster.Run(ctx, n, factory) })
	parts.Go("kube-proxy", func(ctx context.Context) error {
		if err := awaitProxyNeeds(ctx, n, api); err != nil {
			return err
		}
		return proxy(ctx)
	})
	awaitClosed(running, follower.Tried, catchUpTime)
	return parts.Finish(ctx, awaitUsable(running, n, api, began, supervisor))
}

// newComponents reads the settings of upstream's two components, and starts neither.
func newComponents(ctx context.Context, n *plan.Node) (runKubelet, proxy func(context.Context) error, err error) {
	if runKubelet, err = kubelet.New(ctx, n); err != nil {
		return nil, nil, err
	}
	proxy, err = newKubeProxy(n)
	return runKubelet, proxy, err
}

// newInformers returns the caches that kelp's controllers share. None of them
// reads managed fields, which are much of an object. A change is also news of work for
// the kubelet or kube-proxy.
func newInformers(api kubernetes.Interface) informers.SharedInformerFactory {
	return informers.NewSharedInformerFactoryWithOptions(api, 0, informers.WithTransform(func(obj any) (any, error) {
		if _, routine := obj.(*corev1.Node); !routine {
			idle.Wake()
		}
		if object, err := meta.Accessor(obj); err == nil && object.GetManagedFields() != nil {
			object.SetManagedFields(nil)
		}
		return obj, nil
	}))
}
