package node

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"kelp/internal/addon"
	"kelp/internal/addon/dns"
	"kelp/internal/foreign"
	"kelp/internal/kube/client"
	"kelp/internal/member"
	"kelp/internal/plan"
	"kelp/internal/ready"
)

// awaitAPI returns once the node's parts can start without being turned away,
// after which each would back off for a second. What it gives up on needs no
// caveat: the parts try again, and awaitUsable reports what they still lack.
func awaitAPI(ctx context.Context, n *plan.Node, api kubernetes.Interface, supervisor *ready.Pipe) error {
	startup := client.Startup{Pipe: supervisor, Patience: 30 * time.Second}
	if err := startup.Await(ctx, "the API server", func(ctx context.Context) error {
		var code int
		err := api.Discovery().RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).StatusCode(&code).Error()
		switch {
		case err == nil || code != 0:
			return err
		case n.Worker:
			return fmt.Errorf("no answer; %s", member.MeshHint)
		}
		return errors.New("no answer yet")
	}); err != nil {
		return err
	}
	if err := startup.Hope(ctx, "the node's rights", func(ctx context.Context) error {
		_, err := api.CoreV1().Nodes().Get(ctx, n.Name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			return nil
		}
		return err
	}); err != nil {
		return err
	}
	return forgetLastRun(ctx, &startup, n.Name)
}

// awaitUsable reports ready once a pod can run and resolve names, or says what
// of the user's keeps it from that.
func awaitUsable(ctx context.Context, n *plan.Node, api kubernetes.Interface, began time.Time, supervisor *ready.Pipe) error {
	startup := client.Startup{Pipe: supervisor}
	if n.WasUp {
		startup.Patience = 2 * time.Minute
	}
	for _, step := range []struct {
		what  string
		check func(context.Context) error
	}{
		{"the node to be ready", func(ctx context.Context) error { return checkNode(ctx, api, n.Name, began) }},
		{"the default namespace", func(ctx context.Context) error { return checkNamespace(ctx, api) }},
		{"cluster DNS", func(ctx context.Context) error { return dns.Check(ctx, n, began) }},
	} {
		if err := startup.Hope(ctx, step.what, step.check); err != nil {
			return err
		}
	}
	if node, err := api.CoreV1().Nodes().Get(ctx, n.Name, metav1.GetOptions{}); err == nil {
		for _, taint := range node.Spec.Taints {
			if taint.Effect != corev1.TaintEffectPreferNoSchedule {
				startup.Caveat(fmt.Sprintf("it had the taint %s, which keeps most pods off it; see kubectl describe node %s", taint.Key, n.Name))
			}
		}
	}
	startup.Done()
	return nil
}

// checkNode succeeds once the scheduler would use the node, going by a report
// from this run of the kubelet.
func checkNode(ctx context.Context, api kubernetes.Interface, name string, began time.Time) error {
	node, err := api.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	if node.Labels[addon.UserNamespaceLabel] == "" && node.Labels[foreign.Label] == "" {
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
