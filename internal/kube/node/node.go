// Package node runs the kubelet, kube-proxy and kelp's own node controllers in
// one process.
package node

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/record"

	"kelp/internal/addon"
	"kelp/internal/addon/devices"
	"kelp/internal/addon/dns"
	"kelp/internal/addon/storage"
	"kelp/internal/kube/client"
	"kelp/internal/kube/upstream"
	"kelp/internal/layout"
	"kelp/internal/net/policy"
	"kelp/internal/net/publish"
	"kelp/internal/plan"
)

// Run runs the node until ctx ends. It calls notify once a pod can run and
// resolve names.
func Run(ctx context.Context, n *plan.Node, notify func()) error {
	began := time.Now()
	if err := upstream.Prepare(n.Config.FeatureGates); err != nil {
		return err
	}
	if err := client.WriteKubeconfigs(layout.Kubelet, layout.KubeProxy, layout.NodeAddons); err != nil {
		return err
	}
	resolver, err := dns.Start(n)
	if err != nil {
		return err
	}
	kubelet, err := newKubelet(ctx, n)
	if err != nil {
		return err
	}
	proxy, err := newKubeProxy(n)
	if err != nil {
		return err
	}
	api, err := client.New(layout.NodeAddons)
	if err != nil {
		return err
	}

	parts, running := upstream.NewParts(ctx)
	factory := informers.NewSharedInformerFactoryWithOptions(api, 0, informers.WithTransform(dropManagedFields))
	broadcaster := record.NewBroadcaster(record.WithContext(running))
	broadcaster.StartRecordingToSink(&typedcorev1.EventSinkImpl{Interface: api.CoreV1().Events("")})
	volumes := storage.Controller{
		Node: n.Name, Dir: layout.Volumes, API: api,
		Events: broadcaster.NewRecorder(scheme.Scheme, corev1.EventSource{Component: "kelp", Host: n.Name}),
	}

	parts.Go("kubelet", kubelet)
	parts.Go("DNS", resolver)
	parts.Go("storage", func(ctx context.Context) error { return volumes.Run(ctx, factory) })
	parts.Go("devices", func(ctx context.Context) error { return devices.Run(ctx, n.Config.CDI.Devices) })
	parts.Go("network policy", func(ctx context.Context) error { return policy.Run(ctx, n, api, factory) })
	parts.Go("port publishing", func(ctx context.Context) error { return publish.Run(ctx, n, api, factory) })
	start := func() error {
		// kube-proxy would look for its node only once a second.
		if err := client.Await(running, "the node to register", func(ctx context.Context) error {
			_, err := api.CoreV1().Nodes().Get(ctx, n.Name, metav1.GetOptions{})
			return err
		}); err != nil {
			return err
		}
		parts.Go("kube-proxy", proxy)
		for _, step := range []struct {
			what  string
			check func(context.Context) error
		}{
			{"the node to be ready", func(ctx context.Context) error { return checkNode(ctx, api, n.Name, began) }},
			{"the default namespace", func(ctx context.Context) error { return checkNamespace(ctx, api) }},
			{"cluster DNS", func(ctx context.Context) error { return dns.Check(ctx, n, began) }},
		} {
			if err := client.Await(running, step.what, step.check); err != nil {
				return err
			}
		}
		notify()
		return nil
	}
	return parts.Finish(ctx, start())
}

// checkNode succeeds once the scheduler would use the node, going by a report
// from this run of the kubelet.
func checkNode(ctx context.Context, api kubernetes.Interface, name string, began time.Time) error {
	node, err := api.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	if node.Labels[addon.UserNamespaceLabel] == "" {
		return errors.New("it is not labelled yet")
	}
	for _, taint := range node.Spec.Taints {
		if taint.Effect == corev1.TaintEffectNoSchedule && (taint.Key == corev1.TaintNodeNotReady || taint.Key == corev1.TaintNodeUnreachable) {
			return fmt.Errorf("it has the taint %s; conditions: %v", taint.Key, node.Status.Conditions)
		}
	}
	for _, c := range node.Status.Conditions {
		if c.Type == corev1.NodeReady && !c.LastHeartbeatTime.Time.Before(began.Truncate(time.Second)) {
			if c.Status != corev1.ConditionTrue {
				return errors.New(c.Message)
			}
			return nil
		}
	}
	return errors.New("the kubelet has not reported yet")
}

// checkNamespace succeeds once the default namespace has what a pod mounts.
func checkNamespace(ctx context.Context, api kubernetes.Interface) error {
	if _, err := api.CoreV1().ServiceAccounts(metav1.NamespaceDefault).Get(ctx, "default", metav1.GetOptions{}); err != nil {
		return err
	}
	_, err := api.CoreV1().ConfigMaps(metav1.NamespaceDefault).Get(ctx, "kube-root-ca.crt", metav1.GetOptions{})
	return err
}

func dropManagedFields(obj any) (any, error) {
	if object, err := meta.Accessor(obj); err == nil && object.GetManagedFields() != nil {
		object.SetManagedFields(nil)
	}
	return obj, nil
}
