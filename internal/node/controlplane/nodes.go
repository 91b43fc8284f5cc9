package controlplane

import (
	"context"
	"encoding/json"
	"maps"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"

	"kelp/internal/contract/member"
	"kelp/internal/contract/plan"
	"kelp/internal/node/component/client"
	"kelp/internal/node/controlplane/membership"
	"kelp/internal/node/controlplane/objects"
)

// completeNodes gives nodes what a kubelet may not set itself: the label that
// says that it runs in a user namespace, and for this node its role, its slice
// of the pod range and its membership.
func completeNodes(ctx context.Context, n *plan.Node, api kubernetes.Interface) error {
	const retryEvery = 10 * time.Second
	nodes := informers.NewSharedInformerFactory(api, retryEvery).Core().V1().Nodes().Informer()
	return client.Reconcile(ctx, nodes, "label the node", func(node *corev1.Node) (err error) {
		if patch := nodePatch(n, node); patch != nil {
			_, err = api.CoreV1().Nodes().Patch(ctx, node.Name, types.MergePatchType, patch, metav1.PatchOptions{FieldManager: objects.ApplyOptions.FieldManager})
		}
		return err
	})
}

// nodePatch returns a merge patch with what node lacks, or nil.
func nodePatch(n *plan.Node, node *corev1.Node) []byte {
	labels, annotations, spec := map[string]string{}, map[string]string{}, map[string]any{}
	if inUserNS := node.Status.NodeInfo.RunningInUserNamespace; inUserNS != nil {
		labels[objects.UserNamespaceLabel] = strconv.FormatBool(*inUserNS)
	}
	if node.Name == n.Name {
		labels["node-role.kubernetes.io/control-plane"] = ""
		if pods := membership.PodCIDRs(n.Addresses, n.Index); node.Spec.PodCIDR == "" {
			spec["podCIDR"], spec["podCIDRs"] = pods[0], pods
		}
		if n.Member != nil {
			annotations = n.Member.Annotations()
			if node.Annotations[member.EndpointAnnotation] != "" {
				delete(annotations, member.EndpointAnnotation) // The node keeps it current.
			}
		}
		// The TTL controller would write this just as the new node's taint is lifted,
		// and that write would then wait 100 to 200 ms for its next try.
		if !n.Role.HasJoined() && node.Annotations[corev1.ObjectTTLAnnotationKey] == "" {
			annotations[corev1.ObjectTTLAnnotationKey] = "0"
		}
	}
	dropPresent := func(wanted, present map[string]string) {
		maps.DeleteFunc(wanted, func(key, value string) bool { had, ok := present[key]; return ok && had == value })
	}
	dropPresent(labels, node.Labels)
	dropPresent(annotations, node.Annotations)
	if len(labels)+len(annotations)+len(spec) == 0 {
		return nil
	}
	patch, _ := json.Marshal(map[string]any{"metadata": map[string]any{"uid": node.UID, "labels": labels, "annotations": annotations}, "spec": spec})
	return patch
}
