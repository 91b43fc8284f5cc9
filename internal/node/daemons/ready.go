package daemons

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	dto "github.com/prometheus/client_model/go"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	proxymetrics "k8s.io/kubernetes/pkg/proxy/metrics"

	"kelp/internal/contract/member"
	"kelp/internal/contract/mixed"
	"kelp/internal/contract/plan"
	"kelp/internal/node/addon/dns"
	"kelp/internal/node/addon/storage"
	"kelp/internal/node/component"
	"kelp/internal/node/component/client"
	"kelp/internal/node/controlplane/objects"
	"kelp/internal/node/kubelet"
	"kelp/internal/sys/ready"
)

// awaitAPI returns once the node's parts can start without being turned away,
// after which each would back off for a second. What it gives up on needs no
// caveat: the parts try again, and awaitUsable reports what they still lack.
func awaitAPI(ctx context.Context, n *plan.Node, api kubernetes.Interface, supervisor *ready.Pipe) error {
	startup := client.Startup{Pipe: supervisor, Patience: 30 * time.Second}
	checkRights := func(ctx context.Context) error {
		_, err := api.CoreV1().Nodes().Get(ctx, n.Name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			return nil
		}
		return err
	}
	if err := startup.Await(ctx, "the API server", func(ctx context.Context) error {
		if startsEarly(n) && checkRights(ctx) == nil {
			return nil
		}
		return checkAPI(ctx, n, api)
	}); err != nil {
		return err
	}
	if err := startup.AwaitOrWarn(ctx, "the node's rights", checkRights); err != nil {
		return err
	}
	return kubelet.ForgetLastRun(ctx, &startup, n)
}

// startsEarly reports whether the node starts while the API server still creates the
// built-in roles. A new cluster gets the node's rights first, and the kubelet needs no role.
func startsEarly(n *plan.Node) bool { return !n.WasUp && !n.Role.HasJoined() }

func checkAPI(ctx context.Context, n *plan.Node, api kubernetes.Interface) error {
	var code int
	err := api.Discovery().RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).StatusCode(&code).Error()
	switch {
	case err == nil || code != 0:
		return err
	case n.Role.IsWorker():
		return fmt.Errorf("no answer; %s", member.MeshHint)
	}
	return errors.New("no answer yet")
}

// awaitProxyNeeds returns once kube-proxy has its role and its Node. It would look for
// either only once a second.
func awaitProxyNeeds(ctx context.Context, n *plan.Node, api kubernetes.Interface) error {
	return new(client.Startup).Await(ctx, "the node to register", func(ctx context.Context) error {
		if _, err := api.CoreV1().Nodes().Get(ctx, n.Name, metav1.GetOptions{}); err != nil || !startsEarly(n) {
			return err
		}
		return checkAPI(ctx, n, api)
	})
}

// awaitUsable reports ready once a pod can run and resolve names, or says what
// of the user's keeps it from that.
func awaitUsable(ctx context.Context, n *plan.Node, api kubernetes.Interface, began time.Time, supervisor *ready.Pipe) error {
	startup := client.Startup{Pipe: supervisor}
	if n.Proven() {
		startup.Patience = 2 * time.Minute
	}
	for _, step := range []struct {
		what  string
		check func(context.Context) error
	}{
		{"the node to be ready", func(ctx context.Context) error { return checkNode(ctx, api, n.Name, began) }},
		{"the node to be announced", func(ctx context.Context) error { return checkAnnounced(ctx, api, n) }},
		{"the default namespace", func(ctx context.Context) error { return checkNamespace(ctx, api) }},
		{"kube-proxy", func(context.Context) error { return checkProxy() }},
		{"cluster DNS", func(ctx context.Context) error { return dns.Check(ctx, n, began) }},
	} {
		if err := startup.AwaitOrWarn(ctx, step.what, step.check); err != nil {
			return err
		}
	}
	addChecks(n, api, supervisor)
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
	if node.Labels[objects.UserNamespaceLabel] == "" && node.Labels[mixed.Label] == "" {
		return errors.New("it is not labelled yet")
	}
	for _, taint := range node.Spec.Taints {
		if taint.Effect == corev1.TaintEffectNoSchedule && slices.Contains(conditionTaints, taint.Key) {
			return fmt.Errorf("it has the taint %s%s", taint.Key, readyMessage(node))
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

// checkAnnounced succeeds once the cluster has acted on kubelet.AnnounceStart.
func checkAnnounced(ctx context.Context, api kubernetes.Interface, n *plan.Node) error {
	if n.Member == nil && n.SharedFolderID == "" {
		return nil
	}
	node, err := api.CoreV1().Nodes().Get(ctx, n.Name, metav1.GetOptions{})
	if err == nil && (node.Labels[storage.FolderLabel] != n.SharedFolderID || node.Annotations[member.StoppedAnnotation] != "" ||
		slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == member.AbsentTaint })) {
		return errors.New("its Node is still as the last run left it")
	}
	return err
}

// readyMessage adds to a sentence why the node is not ready, if it is not.
func readyMessage(node *corev1.Node) string {
	for _, c := range node.Status.Conditions {
		if c.Type == corev1.NodeReady && c.Status != corev1.ConditionTrue {
			return ": " + c.Message
		}
	}
	return ""
}

// checkProxy succeeds once kube-proxy has written its rules, which it does only
// when it has filled all its caches.
func checkProxy() error {
	var written dto.Metric
	if err := proxymetrics.SyncProxyRulesLastTimestamp.WithLabelValues(string(corev1.IPv4Protocol)).Write(&written); err != nil || written.GetGauge().GetValue() > 0 {
		return err
	}
	switch at, cause := component.LastWatchError(); {
	case apierrors.IsNotFound(cause):
		return client.Permanent(fmt.Errorf("%w; see apiServer.flags.runtime-config and featureGates", cause))
	case (apierrors.IsForbidden(cause) || apierrors.IsUnauthorized(cause)) && time.Since(at) < 3*time.Second:
		return client.Refused(cause)
	case cause != nil:
		return fmt.Errorf("it has written no rules yet: %w", cause)
	}
	return errors.New("it has written no rules yet")
}

// checkNamespace succeeds once the default namespace has what a pod mounts.
func checkNamespace(ctx context.Context, api kubernetes.Interface) error {
	if _, err := api.CoreV1().ServiceAccounts(metav1.NamespaceDefault).Get(ctx, "default", metav1.GetOptions{}); err != nil {
		return err
	}
	_, err := api.CoreV1().ConfigMaps(metav1.NamespaceDefault).Get(ctx, "kube-root-ca.crt", metav1.GetOptions{})
	return err
}
