// Package objects creates the API objects that every kelp cluster has. The
// controllers behind them run in the node process, and most are in node/addon.
package objects

import (
	"context"
	"errors"
	"fmt"
	"time"

	nodev1 "k8s.io/api/node/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	"k8s.io/klog/v2"

	"kelp/internal/contract/config"
	"kelp/internal/contract/plan"
)

// UserNamespaceLabel is on every node whose kubelet runs in a user namespace.
const UserNamespaceLabel = "kubernetes.io/running-in-user-namespace"

// ApplyOptions are those of kelp's own server-side applies.
var ApplyOptions = metav1.ApplyOptions{FieldManager: "kelp", Force: true}

// Install creates the objects that are missing. It leaves alone those that
// exist, RBAC aside: the user may have changed them, and a write could be put
// to an admission webhook that cannot run before the node does.
func Install(ctx context.Context, n *plan.Node, api kubernetes.Interface) error {
	gvisor := &nodev1.RuntimeClass{ObjectMeta: metav1.ObjectMeta{Name: config.GVisorHandler}, Handler: config.GVisorHandler}
	return errors.Join(
		InstallRBAC(ctx, n, api),
		ensure(ctx, api.RbacV1().ClusterRoles(), metricsReader()),
		installDNS(ctx, n, api),
		ensure(ctx, api.NodeV1().RuntimeClasses(), gvisor),
		ensureStorageClass(ctx, api),
		ensureSharedClass(ctx, n, api),
	)
}

// Keep brings back, within a minute, what the user deletes, until ctx ends.
func Keep(ctx context.Context, n *plan.Node, api kubernetes.Interface) error {
	if err := dropProxyLink(ctx, api); err != nil {
		klog.ErrorS(err, "Cannot remove a label from the DNS Service")
	}
	return wait.PollUntilContextCancel(ctx, time.Minute, false, func(ctx context.Context) (bool, error) {
		if err := Install(ctx, n, api); err != nil {
			klog.ErrorS(err, "Cannot restore a built-in object; will retry")
		}
		return false, nil
	})
}

// objects is the part of a typed client that ensure needs.
type objects[T metav1.Object] interface {
	Get(context.Context, string, metav1.GetOptions) (T, error)
	Create(context.Context, T, metav1.CreateOptions) (T, error)
}

func ensure[T metav1.Object](ctx context.Context, client objects[T], want T) error {
	_, err := client.Get(ctx, want.GetName(), metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		_, err = client.Create(ctx, want, metav1.CreateOptions{FieldManager: ApplyOptions.FieldManager})
	}
	// Another control-plane node may have been quicker.
	if err != nil && !apierrors.IsAlreadyExists(err) {
		return fmt.Errorf("create %s: %w", want.GetName(), err)
	}
	return nil
}
