// Package roster is the node's side of the mesh. It tells the host which Nodes
// are members, and tells the cluster when the host's address has changed.
package roster

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"net/netip"
	"path"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"kelp/internal/contract/member"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/component/client"
)

const (
	// askEvery is how often the host is asked for its address.
	askEvery   = 5 * time.Second
	retryDelay = 500 * time.Millisecond
)

// Run serves until ctx ends.
func Run(ctx context.Context, n *plan.Node, factory informers.SharedInformerFactory) error {
	if n.Member == nil {
		<-ctx.Done()
		return nil
	}
	// Only the kubelet may write to its Node.
	kubelet, err := client.New(nodefs.Kubelet)
	if err != nil {
		return err
	}
	nodes, changed := factory.Core().V1().Nodes(), make(chan struct{}, 1)
	note := func(any) {
		select {
		case changed <- struct{}{}:
		default:
		}
	}
	_, err = nodes.Informer().AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: note, DeleteFunc: note, UpdateFunc: func(before, after any) {
		if node := after.(*corev1.Node); node.DeletionTimestamp != nil || !maps.Equal(before.(*corev1.Node).Annotations, node.Annotations) {
			note(after)
		}
	}})
	if err != nil {
		return err
	}
	factory.Start(ctx.Done())
	// Half a list would cut off the other half.
	for cache.WaitForCacheSync(ctx.Done(), nodes.Informer().HasSynced) && ctx.Err() == nil {
		pause := askEvery
		list, err := nodes.Lister().List(labels.Everything())
		if err == nil {
			err = exchange(ctx, n.Name, kubelet, membersOf(list))
		}
		if err != nil && ctx.Err() == nil {
			klog.FromContext(ctx).Error(err, "Cannot bring the mesh up to date")
			pause = retryDelay
		}
		select {
		case <-ctx.Done():
		case <-changed:
		case <-time.After(pause):
		}
	}
	return nil
}

// membersOf puts the oldest first, which keeps a key or an index that two name.
func membersOf(nodes []*corev1.Node) (members []member.Member) {
	slices.SortFunc(nodes, func(a, b *corev1.Node) int {
		return cmp.Or(a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(a.Name, b.Name))
	})
	for _, node := range nodes {
		if m, ok := member.FromNode(node.Name, node.Annotations); ok && node.DeletionTimestamp == nil {
			// A node writes this itself, and must not make the list too long.
			m.Endpoint = netip.AddrPortFrom(m.Endpoint.Addr().WithZone(""), m.Endpoint.Port())
			members = append(members, m)
		}
	}
	return members
}

func exchange(ctx context.Context, name string, kubelet kubernetes.Interface, members []member.Member) error {
	own, err := Exchange(ctx, path.Join(nodefs.Sockets, nodefs.MeshSocketName), members)
	if err != nil || !slices.ContainsFunc(members, func(m member.Member) bool { return m.Name == name && m.Endpoint != own }) {
		return err
	}
	patch, err := json.Marshal(map[string]any{"metadata": map[string]any{"annotations": map[string]netip.AddrPort{member.EndpointAnnotation: own}}})
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, askEvery)
	defer cancel()
	_, err = kubelet.CoreV1().Nodes().Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}
