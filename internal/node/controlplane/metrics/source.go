package metrics

import (
	"cmp"
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	listers "k8s.io/client-go/listers/core/v1"
	api "k8s.io/metrics/pkg/apis/metrics"
)

// source joins the API's objects with their kubelets' figures.
type source struct {
	nodes    listers.NodeLister
	pods     listers.PodLister
	kubelets *kubelets
}

// usage leaves out the nodes that are known to be down, which would only keep
// the caller waiting.
func (s *source) usage(ctx context.Context, names []string) map[string]map[subject]usage {
	s.kubelets.forget(func(name string) bool { _, err := s.nodes.Get(name); return err != nil })
	slices.Sort(names)
	return s.kubelets.usage(ctx, slices.DeleteFunc(slices.Compact(names), func(name string) bool {
		node, err := s.nodes.Get(name)
		return err != nil || slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
			return c.Type == corev1.NodeReady && c.Status == corev1.ConditionUnknown
		})
	}))
}

func (s *source) nodeMetrics(ctx context.Context, nodes []*corev1.Node) (list []api.NodeMetrics) {
	var names []string
	for _, node := range nodes {
		names = append(names, node.Name)
	}
	figures := s.usage(ctx, names)
	slices.SortFunc(nodes, byName)
	for _, node := range nodes {
		if u, ok := figures[node.Name][subject{}]; ok {
			list = append(list, api.NodeMetrics{
				ObjectMeta: describe(node), Timestamp: metav1.NewTime(u.at), Window: metav1.Duration{Duration: u.window}, Usage: u.list,
			})
		}
	}
	return list
}

func (s *source) podMetrics(ctx context.Context, pods []*corev1.Pod) (list []api.PodMetrics) {
	var names []string
	for _, pod := range pods {
		names = append(names, pod.Spec.NodeName)
	}
	figures := s.usage(ctx, names)
	slices.SortFunc(pods, byName)
	for _, pod := range pods {
		if m, ok := podMetrics(pod, figures[pod.Spec.NodeName]); ok {
			list = append(list, m)
		}
	}
	return list
}

// podMetrics has nothing for a pod until each running container has figures:
// an autoscaler would take a part for the whole.
func podMetrics(pod *corev1.Pod, figures map[subject]usage) (m api.PodMetrics, ok bool) {
	m.ObjectMeta = describe(pod)
	for _, c := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses, pod.Status.EphemeralContainerStatuses) {
		if c.State.Running == nil {
			continue
		}
		u, ok := figures[subject{pod.Namespace, pod.Name, c.Name}]
		// Figures from before its start are those of an earlier one of that name.
		if !ok || u.at.Before(c.State.Running.StartedAt.Time) {
			return m, false
		}
		m.Timestamp, m.Window.Duration = metav1.NewTime(u.at), max(m.Window.Duration, u.window)
		m.Containers = append(m.Containers, api.ContainerMetrics{Name: c.Name, Usage: u.list})
	}
	return m, len(m.Containers) > 0
}

func describe(o metav1.Object) metav1.ObjectMeta {
	return metav1.ObjectMeta{Name: o.GetName(), Namespace: o.GetNamespace(), Labels: o.GetLabels(), CreationTimestamp: metav1.Now()}
}

func byName[T metav1.Object](a, b T) int {
	return cmp.Or(cmp.Compare(a.GetNamespace(), b.GetNamespace()), cmp.Compare(a.GetName(), b.GetName()))
}
