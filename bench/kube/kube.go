// Package kube is how the benchmarks reach and tidy a cluster on a test host.
package kube

import (
	"context"
	"errors"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/clientcmd"

	"kelp/bench/harness"
	"kelp/test/testhost"
)

// Patience bounds each wait for a cluster.
const Patience = 5 * time.Minute

// Connect returns a client that dials as the user, with no limit on its rate.
func Connect(user *testhost.User, kubeconfig string) (*typedcorev1.CoreV1Client, error) {
	rest, err := clientcmd.RESTConfigFromKubeConfig([]byte(kubeconfig))
	if err != nil {
		return nil, err
	}
	rest.Dial, rest.QPS, rest.ContentType = user.Dial, -1, runtime.ContentTypeProtobuf
	return typedcorev1.NewForConfig(rest)
}

// Clear deletes the pods, and waits until they are gone.
func Clear(ctx context.Context, pods typedcorev1.PodInterface) error {
	if err := pods.DeleteCollection(ctx, metav1.DeleteOptions{}, metav1.ListOptions{}); err != nil {
		return err
	}
	return wait.PollUntilContextTimeout(ctx, 100*time.Millisecond, Patience, true, func(ctx context.Context) (bool, error) {
		left, err := pods.List(ctx, metav1.ListOptions{Limit: 1})
		return err == nil && len(left.Items) == 0, err
	})
}

// Create tries until the cluster admits the object.
func Create[T any](ctx context.Context, client interface {
	Create(context.Context, T, metav1.CreateOptions) (T, error)
}, object T) error {
	return Retry(ctx, func() error {
		_, err := client.Create(ctx, object, metav1.CreateOptions{})
		return err
	})
}

// Retry tries until there is no error, for at most Patience.
func Retry(ctx context.Context, try func() error) error {
	ctx, cancel := context.WithTimeout(ctx, Patience)
	defer cancel()
	for {
		err := try()
		if err == nil {
			return nil
		}
		if ended := harness.Sleep(ctx, 50*time.Millisecond); ended != nil {
			return errors.Join(ended, err)
		}
	}
}
