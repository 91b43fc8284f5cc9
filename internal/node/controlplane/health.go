package controlplane

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"kelp/internal/contract/plan"
	"kelp/internal/node/component"
	"kelp/internal/node/component/client"
	"kelp/internal/node/controlplane/objects"
	"kelp/internal/sys/health"
	"kelp/internal/sys/ready"
)

// checkReady asks the API server, and names those of its checks that fail.
func checkReady(ctx context.Context, admin kubernetes.Interface) error {
	body, err := admin.Discovery().RESTClient().Get().AbsPath("/readyz").MaxRetries(0).DoRaw(ctx)
	var failed []string
	for line := range strings.Lines(string(body)) {
		if check, ok := strings.CutPrefix(line, "[-]"); ok {
			check, _, _ = strings.Cut(check, " ")
			failed = append(failed, check)
		}
	}
	if len(failed) > 0 {
		return fmt.Errorf("these of its checks fail: %s", strings.Join(failed, ", "))
	}
	return err
}

// awaitAPIServer gives up if the server needs an API that it was told not to serve.
func awaitAPIServer(ctx context.Context, admin kubernetes.Interface, startup *client.Startup) error {
	return startup.Await(ctx, "the API server", func(ctx context.Context) error {
		err := checkReady(ctx, admin)
		if _, cause := component.LastWatchError(); err != nil && apierrors.IsNotFound(cause) {
			return client.Permanent(fmt.Errorf("%w; see apiServer.flags.runtime-config and featureGates", cause))
		}
		return err
	})
}

// awaitControllers waits until the scheduler and the controller manager can work.
func awaitControllers(ctx context.Context, n *plan.Node, c controllers, startup *client.Startup) error {
	awaited := []*caches{c.scheduler}
	// The manager is the last of all to start, and no pod of a proven cluster waits for it.
	if !n.Proven() {
		awaited = append(awaited, c.manager)
	}
	for _, component := range awaited {
		if err := startup.AwaitOrWarn(ctx, component.component, func(context.Context) error {
			switch err := component.check(); {
			case err == nil || errors.Is(err, errFilling):
				return err
			case apierrors.IsNotFound(err):
				return client.Permanent(err)
			default:
				return client.Refused(err)
			}
		}); err != nil {
			return err
		}
	}
	return nil
}

// installBuiltIns creates the built-in objects. If the user's own objects keep it
// from that, each question about the cluster's health tries again.
func installBuiltIns(ctx context.Context, n *plan.Node, admin kubernetes.Interface, startup *client.Startup) error {
	var installed atomic.Bool
	install := func(ctx context.Context) (err error) {
		if !installed.Load() {
			err = objects.Install(ctx, n, admin)
			installed.Store(err == nil)
		}
		return err
	}
	startup.Pipe.AddCheck("admission control", func(ctx context.Context) health.Report {
		ctx, cancel := context.WithTimeout(ctx, health.CheckTime/2)
		defer cancel()
		if err := install(ctx); err != nil {
			return health.Warning("a built-in object is missing: %v", err)
		}
		return health.Report{}
	})
	return startup.AwaitOrWarn(ctx, "the built-in objects", install)
}

// addChecks has kelp status look at what the start waited for, and at the other nodes.
func addChecks(n *plan.Node, admin kubernetes.Interface, c controllers, supervisor *ready.Pipe) {
	supervisor.AddCheck("kube-scheduler", c.scheduler.health)
	supervisor.AddCheck("kube-controller-manager", c.manager.health)
	supervisor.AddCheck("the API server", func(ctx context.Context) health.Report {
		if err := checkReady(ctx, admin); err != nil {
			return health.Problem("the API server is not ready: %v", err)
		}
		if err := checkOtherNodes(ctx, n, admin); err != nil {
			return health.Warning("%v", err)
		}
		return health.Report{}
	})
}

func checkOtherNodes(ctx context.Context, n *plan.Node, admin kubernetes.Interface) error {
	if n.Member == nil {
		return nil
	}
	nodes, err := admin.CoreV1().Nodes().List(ctx, metav1.ListOptions{ResourceVersion: "0"})
	if err != nil {
		return fmt.Errorf("cannot list the nodes: %w", err)
	}
	var unready []string
	for _, node := range nodes.Items {
		for _, c := range node.Status.Conditions {
			if c.Type == corev1.NodeReady && c.Status != corev1.ConditionTrue && node.Name != n.Name {
				unready = append(unready, node.Name)
			}
		}
	}
	if len(unready) > 0 {
		return errors.New("these nodes are not ready: " + strings.Join(unready, ", "))
	}
	return nil
}
