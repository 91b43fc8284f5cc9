// Package presence keeps new pods off nodes that are not there. Upstream goes by a
// Node's last report until 50 s have passed since the node's stop, or since the
// control plane's start.
package presence

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/retry"
	"k8s.io/klog/v2"

	"kelp/internal/contract/member"
	"kelp/internal/node/component/client"
)

const (
	// markTime bounds the first marks, which a webhook that cannot run yet may hold up.
	markTime   = 10 * time.Second
	retryEvery = 10 * time.Second
)

// A Marker keeps member.AbsentTaint on each Node that has announced its stop, or
// has not renewed its lease since the Marker began.
type Marker struct {
	own string
	api kubernetes.Interface

	mu sync.Mutex
	// unheard has the time in each lease that has not changed yet. It is compared
	// with no clock, since the hosts' clocks may differ.
	unheard map[string]*metav1.MicroTime
}

// Begin marks all nodes but own. Call it before the scheduler starts, and then Run.
func Begin(ctx context.Context, own string, api kubernetes.Interface) *Marker {
	m := &Marker{own: own, api: api, unheard: map[string]*metav1.MicroTime{}}
	ctx, cancel := context.WithTimeout(ctx, markTime)
	defer cancel()
	leases, err := api.CoordinationV1().Leases(corev1.NamespaceNodeLease).List(ctx, metav1.ListOptions{})
	if err == nil {
		for _, lease := range leases.Items {
			m.unheard[lease.Name] = lease.Spec.RenewTime
			err = errors.Join(err, m.mark(ctx, lease.Name))
		}
	}
	if err != nil {
		klog.ErrorS(err, "Cannot mark the nodes that have not reported yet")
	}
	return m
}

// Run keeps the marks current until ctx ends.
func (m *Marker) Run(ctx context.Context) error {
	factory := informers.NewSharedInformerFactoryWithOptions(m.api, retryEvery, informers.WithNamespace(corev1.NamespaceNodeLease))
	nodes, leases := factory.Core().V1().Nodes().Informer(), factory.Coordination().V1().Leases().Informer()
	ended := make(chan error, 1)
	go func() {
		ended <- client.Reconcile(ctx, leases, "note that a node is back", func(lease *coordinationv1.Lease) error {
			m.mu.Lock()
			defer m.mu.Unlock()
			if last, ok := m.unheard[lease.Name]; !ok || last.Equal(lease.Spec.RenewTime) {
				return nil
			}
			delete(m.unheard, lease.Name)
			return m.mark(ctx, lease.Name)
		})
	}()
	err := client.Reconcile(ctx, nodes, "mark a node as absent or present", func(node *corev1.Node) error {
		m.mu.Lock()
		defer m.mu.Unlock()
		if m.isAbsent(node) == slices.ContainsFunc(node.Spec.Taints, isMark) {
			return nil
		}
		return m.mark(ctx, node.Name)
	})
	return errors.Join(err, <-ended)
}

func isMark(t corev1.Taint) bool { return t.Key == member.AbsentTaint }

// isAbsent spares the own node, which may next start with no Marker to clear it.
func (m *Marker) isAbsent(node *corev1.Node) bool {
	_, unheard := m.unheard[node.Name]
	return node.Name != m.own && (unheard || node.Annotations[member.StoppedAnnotation] != "")
}

func (m *Marker) mark(ctx context.Context, name string) error {
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		node, err := m.api.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			return nil
		} else if err != nil || m.isAbsent(node) == slices.ContainsFunc(node.Spec.Taints, isMark) {
			return err
		}
		if node.Spec.Taints = slices.DeleteFunc(node.Spec.Taints, isMark); m.isAbsent(node) {
			node.Spec.Taints = append(node.Spec.Taints, corev1.Taint{Key: member.AbsentTaint, Effect: corev1.TaintEffectNoSchedule})
		}
		_, err = m.api.CoreV1().Nodes().Update(ctx, node, metav1.UpdateOptions{})
		return err
	})
}
