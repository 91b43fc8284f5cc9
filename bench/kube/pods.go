package kube

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"
	watchtools "k8s.io/client-go/tools/watch"
)

// RunPods creates pods in the default namespace, and times them until all are Ready.
func RunPods(ctx context.Context, api typedcorev1.CoreV1Interface, count int, newPod func(int) *corev1.Pod) (time.Duration, []*corev1.Pod, error) {
	ctx, cancel := context.WithTimeout(ctx, Patience)
	defer cancel()
	batch := fmt.Sprint(time.Now().UnixNano())
	// An informer, since the server drops a watch that falls behind.
	source := cache.NewFilteredListWatchFromClient(api.RESTClient(), "pods", metav1.NamespaceDefault, func(o *metav1.ListOptions) { o.LabelSelector = "batch=" + batch })
	_, informer, changes, _ := watchtools.NewIndexerInformerWatcher(source, &corev1.Pod{})
	defer changes.Stop()
	defer context.AfterFunc(ctx, changes.Stop)()
	if !cache.WaitForCacheSync(ctx.Done(), informer.HasSynced) {
		return 0, nil, fmt.Errorf("watch the pods: %w", context.Cause(ctx))
	}
	began := time.Now()
	if err := Concurrently(count, func(i int) error {
		pod := newPod(i)
		metav1.SetMetaDataLabel(&pod.ObjectMeta, "batch", batch)
		return Create(ctx, api.Pods(metav1.NamespaceDefault), pod)
	}); err != nil {
		return 0, nil, err
	}
	ready := map[string]*corev1.Pod{}
	for change := range changes.ResultChan() {
		pod, ok := change.Object.(*corev1.Pod)
		if !ok {
			break
		}
		for _, c := range pod.Status.Conditions {
			if c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue {
				ready[pod.Name] = pod
			}
		}
		if len(ready) == count {
			return time.Since(began), slices.Collect(maps.Values(ready)), nil
		}
	}
	return 0, nil, fmt.Errorf("%d of %d pods are Ready: %w", len(ready), count, context.Cause(ctx))
}

// Concurrently makes count calls, sixteen at a time.
func Concurrently(count int, f func(int) error) error {
	var calls errgroup.Group
	calls.SetLimit(16)
	for i := range count {
		calls.Go(func() error { return f(i) })
	}
	return calls.Wait()
}
