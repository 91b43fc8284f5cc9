package metrics

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/endpoints/request"
	api "k8s.io/metrics/pkg/apis/metrics"
)

// nodeStorage and podStorage are the two resources, as the API server wants them.
type (
	nodeStorage struct {
		readOnly
		*source
	}
	podStorage struct {
		readOnly
		*source
	}
)

func (nodeStorage) New() runtime.Object     { return &api.NodeMetrics{} }
func (nodeStorage) NewList() runtime.Object { return &api.NodeMetricsList{} }
func (nodeStorage) NamespaceScoped() bool   { return false }
func (nodeStorage) GetSingularName() string { return "" }

func (s nodeStorage) Get(ctx context.Context, name string, _ *metav1.GetOptions) (runtime.Object, error) {
	if node, err := s.nodes.Get(name); err == nil {
		if found := s.nodeMetrics(ctx, []*corev1.Node{node}); len(found) > 0 {
			return &found[0], nil
		}
	}
	return nil, apierrors.NewNotFound(api.Resource("nodes"), name)
}

func (s nodeStorage) List(ctx context.Context, options *internalversion.ListOptions) (runtime.Object, error) {
	nodes, err := s.nodes.List(labels.Everything())
	return &api.NodeMetricsList{Items: s.nodeMetrics(ctx, selected(nodes, options))}, err
}

func (podStorage) New() runtime.Object     { return &api.PodMetrics{} }
func (podStorage) NewList() runtime.Object { return &api.PodMetricsList{} }
func (podStorage) NamespaceScoped() bool   { return true }
func (podStorage) GetSingularName() string { return "" }

func (s podStorage) Get(ctx context.Context, name string, _ *metav1.GetOptions) (runtime.Object, error) {
	if pod, err := s.pods.Pods(request.NamespaceValue(ctx)).Get(name); err == nil {
		if found := s.podMetrics(ctx, []*corev1.Pod{pod}); len(found) > 0 {
			return &found[0], nil
		}
	}
	return nil, apierrors.NewNotFound(api.Resource("pods"), name)
}

func (s podStorage) List(ctx context.Context, options *internalversion.ListOptions) (runtime.Object, error) {
	pods, err := s.pods.Pods(request.NamespaceValue(ctx)).List(labels.Everything())
	return &api.PodMetricsList{Items: s.podMetrics(ctx, selected(pods, options))}, err
}

func selected[T metav1.Object](all []T, options *internalversion.ListOptions) []T {
	return slices.DeleteFunc(all, func(o T) bool {
		names := fields.Set{"metadata.name": o.GetName(), "metadata.namespace": o.GetNamespace()}
		return options.LabelSelector != nil && !options.LabelSelector.Matches(labels.Set(o.GetLabels())) ||
			options.FieldSelector != nil && !options.FieldSelector.Matches(names)
	})
}

// readOnly is what the two resources share.
type readOnly struct{}

func (readOnly) Destroy() {}

// ConvertToTable makes the columns of kubectl get.
func (readOnly) ConvertToTable(_ context.Context, object, _ runtime.Object) (*metav1.Table, error) {
	table := &metav1.Table{ColumnDefinitions: []metav1.TableColumnDefinition{
		{Name: "Name", Type: "string", Format: "name"}, {Name: "CPU", Type: "string"}, {Name: "Memory", Type: "string"}, {Name: "Window", Type: "string"},
	}}
	add := func(item runtime.Object) error {
		var cells []any
		switch m := item.(type) {
		case *api.NodeMetrics:
			cells = []any{m.Name, m.Usage.Cpu().String(), m.Usage.Memory().String(), m.Window.Duration.String()}
		case *api.PodMetrics:
			var cpu, memory resource.Quantity
			for _, c := range m.Containers {
				cpu.Add(*c.Usage.Cpu())
				memory.Add(*c.Usage.Memory())
			}
			cells = []any{m.Name, cpu.String(), memory.String(), m.Window.Duration.String()}
		}
		table.Rows = append(table.Rows, metav1.TableRow{Cells: cells, Object: runtime.RawExtension{Object: item}})
		return nil
	}
	if meta.IsListType(object) {
		return table, meta.EachListItem(object, add)
	}
	return table, add(object)
}
