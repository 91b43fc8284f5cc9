package kubelet

import (
	"context"
	"errors"
	"io/fs"
	"os"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/klog/v2"
	podutil "k8s.io/kubernetes/pkg/api/v1/pod"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/component/client"
)

// booted exists once SettleLastRun has run in this life of the node.
const booted = nodefs.Run + "/booted"

// ForgetLastRun is SettleLastRun in a cluster of kelp's.
func ForgetLastRun(ctx context.Context, startup *client.Startup, n *plan.Node) error {
	api, err := client.New(nodefs.Kubelet)
	if err != nil {
		return err
	}
	return SettleLastRun(ctx, startup, api, n)
}

// SettleLastRun tells the API what became of the pods, when the node has just
// been started and before its kubelet is. None of them runs, so none is ready:
// kubectl wait and Services would otherwise go by the last run's word.
func SettleLastRun(ctx context.Context, startup *client.Startup, api kubernetes.Interface, n *plan.Node) error {
	if _, err := os.Stat(booted); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	stop, err := readLastStop(ctx)
	if err != nil {
		return err
	}
	if err := startup.AwaitOrWarn(ctx, "the last run's pods to be marked", func(ctx context.Context) error {
		return markPods(ctx, api, podsOf(n), stop)
	}); err != nil {
		return err
	}
	if err := stop.close(); err != nil {
		return err
	}
	return os.WriteFile(booted, nil, 0o600)
}

// podsOf selects the node's pods. A cluster's only API server has just filled its cache,
// and would take up to 100 ms to make sure that the cache is current.
func podsOf(n *plan.Node) metav1.ListOptions {
	options := metav1.ListOptions{FieldSelector: "spec.nodeName=" + n.Name}
	if !n.Role.HasJoined() && !n.Shared() {
		options.ResourceVersion = "0"
	}
	return options
}

// markPods fails if another try would mark more pods.
func markPods(ctx context.Context, api kubernetes.Interface, which metav1.ListOptions, stop *lastStop) (again error) {
	pods, err := api.CoreV1().Pods("").List(ctx, which)
	if err != nil {
		return err
	}
	for i := range pods.Items {
		pod := &pods.Items[i]
		stop.release(pod)
		if !stop.endAttempt(pod) && !podutil.IsPodReady(pod) {
			continue
		}
		for _, kind := range []corev1.PodConditionType{corev1.PodReady, corev1.ContainersReady} {
			podutil.UpdatePodCondition(&pod.Status, &corev1.PodCondition{Type: kind, Status: corev1.ConditionFalse, Reason: "NodeRestarted"})
		}
		for i := range pod.Status.ContainerStatuses {
			pod.Status.ContainerStatuses[i].Ready = false
		}
		_, err := api.CoreV1().Pods(pod.Namespace).UpdateStatus(ctx, pod, metav1.UpdateOptions{})
		var answer apierrors.APIStatus
		switch {
		case err == nil:
		case apierrors.IsConflict(err) || !errors.As(err, &answer):
			again = err
		default:
			// A refusal, say by a webhook that cannot run yet, must not block the start.
			klog.ErrorS(err, "Cannot update the status of the last run's pod", "pod", klog.KObj(pod))
		}
	}
	return again
}
