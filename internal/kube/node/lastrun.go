package node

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

	"kelp/internal/kube/client"
	"kelp/internal/layout"
)

// booted exists once forgetLastRun has run in this life of the node.
const booted = layout.Run + "/booted"

// forgetLastRun marks the node's pods as not ready when the node has just been
// started, since none of them runs. Until the kubelet caught up, kubectl wait
// and Services would otherwise go by the last run's word.
func forgetLastRun(ctx context.Context, startup *client.Startup, node string) error {
	if _, err := os.Stat(booted); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	api, err := client.New(layout.Kubelet)
	if err != nil {
		return err
	}
	if err := startup.Hope(ctx, "the last run's pods to be marked", func(ctx context.Context) error {
		return markNotReady(ctx, api, node)
	}); err != nil {
		return err
	}
	return os.WriteFile(booted, nil, 0o600)
}

// markNotReady fails if another try would mark more pods.
func markNotReady(ctx context.Context, api kubernetes.Interface, node string) (again error) {
	pods, err := api.CoreV1().Pods("").List(ctx, metav1.ListOptions{FieldSelector: "spec.nodeName=" + node})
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
		_, err := api.CoreV1().Pods(pod.Namespace).UpdateStatus(ctx, pod, metav1.UpdateOptions{})
		var answer apierrors.APIStatus
		switch {
		case err == nil:
		case apierrors.IsConflict(err) || !errors.As(err, &answer):
			again = err
		default:
			// A refusal, say by a webhook that cannot run yet, must not block the start.
			klog.ErrorS(err, "Cannot mark the pod as not ready", "pod", klog.KObj(pod))
		}
	}
	return again
}
