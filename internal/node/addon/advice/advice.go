// Package advice tells a pod, by an event, why something that it asks of its node
// will not work as on an ordinary one. The pod itself would only show an empty
// folder or an errno.
package advice

import (
	"context"
	"encoding/json"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/component/client"
)

// mountsAnnotation lists, on a Node, the paths at which it has folders of its host.
const mountsAnnotation = "kelp/mounts"

// Run advises each pod that is about to start on this node, until ctx ends.
func Run(ctx context.Context, n *plan.Node, factory informers.SharedInformerFactory, events record.EventRecorder) error {
	a := advisor{node: n, mountsElsewhere: func() map[string][]string { return nil }}
	if n.Member != nil {
		nodes := factory.Core().V1().Nodes().Informer()
		a.mountsElsewhere = func() map[string][]string { return mountsOf(nodes.GetStore().List()) }
		if err := announceMounts(ctx, n, nodes); err != nil {
			return err
		}
	}
	pods := factory.Core().V1().Pods().Informer()
	factory.Start(ctx.Done())
	factory.WaitForCacheSync(ctx.Done())
	_, err := pods.AddEventHandler(cache.FilteringResourceEventHandler{
		FilterFunc: func(obj any) bool {
			pod, ok := obj.(*corev1.Pod)
			return ok && pod.Spec.NodeName == n.Name && pod.Status.Phase == corev1.PodPending
		},
		Handler: cache.ResourceEventHandlerFuncs{AddFunc: func(obj any) {
			for _, w := range a.warnings(obj.(*corev1.Pod)) {
				events.Event(obj.(*corev1.Pod), corev1.EventTypeWarning, w.reason, w.message)
			}
		}},
	})
	if err != nil && ctx.Err() == nil {
		return err
	}
	<-ctx.Done()
	return nil
}

func mountsOf(nodes []any) map[string][]string {
	all := map[string][]string{}
	for _, obj := range nodes {
		var paths []string
		if node := obj.(*corev1.Node); json.Unmarshal([]byte(node.Annotations[mountsAnnotation]), &paths) == nil {
			all[node.Name] = paths
		}
	}
	return all
}

// announceMounts keeps this node's annotation true.
func announceMounts(ctx context.Context, n *plan.Node, nodes cache.SharedInformer) error {
	var paths []string
	for _, m := range n.Config.Mounts {
		paths = append(paths, m.Node)
	}
	announce := func(obj any) {
		if obj.(*corev1.Node).Name != n.Name || slices.Equal(mountsOf([]any{obj})[n.Name], paths) {
			return
		}
		api, err := client.New(nodefs.Kubelet)
		if err == nil {
			err = annotate(ctx, api, n.Name, paths)
		}
		if err != nil {
			klog.ErrorS(err, "Cannot list the node's mounts in its Node; will retry at its next change")
		}
	}
	_, err := nodes.AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: announce, UpdateFunc: func(_, obj any) { announce(obj) }})
	return err
}

func annotate(ctx context.Context, api kubernetes.Interface, node string, paths []string) error {
	var value any // Null removes the annotation.
	if list, _ := json.Marshal(paths); paths != nil {
		value = string(list)
	}
	patch, _ := json.Marshal(map[string]any{"metadata": map[string]any{"annotations": map[string]any{mountsAnnotation: value}}})
	_, err := api.CoreV1().Nodes().Patch(ctx, node, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}
