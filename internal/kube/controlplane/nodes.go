package controlplane

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1apply "k8s.io/client-go/applyconfigurations/core/v1"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
	podutil "k8s.io/kubernetes/pkg/api/v1/pod"

	"kelp/internal/addon"
	"kelp/internal/layout"
	"kelp/internal/plan"
)

// completeNodes gives nodes what a kubelet may not set itself: the label that
// says that it runs in a user namespace, and its slice of the pod range.
func completeNodes(ctx context.Context, n *plan.Node, api kubernetes.Interface) error {
	complete := func(obj any) {
		node, ok := obj.(*corev1.Node)
		if !ok {
			return
		}
		if want, needed := nodeAdditions(n, node); needed {
			if _, err := api.CoreV1().Nodes().Apply(ctx, want, addon.ApplyOptions); err != nil {
				klog.ErrorS(err, "Cannot label the node; will retry", "node", node.Name)
			}
		}
	}
	const retryEvery = 10 * time.Second
	nodes := informers.NewSharedInformerFactory(api, retryEvery).Core().V1().Nodes().Informer()
	if _, err := nodes.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    complete,
		UpdateFunc: func(_, obj any) { complete(obj) },
	}); err != nil {
		return err
	}
	nodes.RunWithContext(ctx)
	return nil
}

func nodeAdditions(n *plan.Node, node *corev1.Node) (want *corev1apply.NodeApplyConfiguration, needed bool) {
	// The UID keeps the request from making anew a node that was just deleted.
	want = corev1apply.Node(node.Name).WithUID(node.UID)
	if inUserNS := node.Status.NodeInfo.RunningInUserNamespace; inUserNS != nil {
		value := strconv.FormatBool(*inUserNS)
		want.WithLabels(map[string]string{addon.UserNamespaceLabel: value})
		needed = node.Labels[addon.UserNamespaceLabel] != value
	}
	if node.Name == n.Name {
		spec := corev1apply.NodeSpec()
		for _, family := range n.Addresses.Families() {
			spec.WithPodCIDRs(family.PodSlice(n.Index).String())
		}
		want.WithSpec(spec.WithPodCIDR(spec.PodCIDRs[0]))
		needed = needed || node.Spec.PodCIDR == ""
	}
	return want, needed
}

// booted exists once forgetLastRun has run in this life of the node.
const booted = layout.Run + "/booted"

// forgetLastRun marks the node's pods as not ready when the node has just been
// started, since none of them runs. Until the kubelet caught up, kubectl wait
// and Services would otherwise go by the last run's word.
func forgetLastRun(ctx context.Context, n *plan.Node, api kubernetes.Interface) error {
	if _, err := os.Stat(booted); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	pods, err := api.CoreV1().Pods("").List(ctx, metav1.ListOptions{FieldSelector: "spec.nodeName=" + n.Name})
	if err != nil {
		return err
	}
	for i := range pods.Items {
		pod := &pods.Items[i]
		if !podutil.IsPodReady(pod) {
			continue
		}
		for _, kind := range []corev1.PodConditionType{corev1.PodReady, corev1.ContainersReady} {
			podutil.UpdatePodCondition(&pod.Status, &corev1.PodCondition{Type: kind, Status: corev1.ConditionFalse, Reason: "NodeRestarted"})
		}
		for i := range pod.Status.ContainerStatuses {
			pod.Status.ContainerStatuses[i].Ready = false
		}
		// A refusal, say by a webhook that cannot run yet, must not block the start.
		if _, err := api.CoreV1().Pods(pod.Namespace).UpdateStatus(ctx, pod, metav1.UpdateOptions{}); err != nil {
			klog.ErrorS(err, "Cannot mark the pod as not ready", "pod", klog.KObj(pod))
		}
	}
	return os.WriteFile(booted, nil, 0o600)
}
