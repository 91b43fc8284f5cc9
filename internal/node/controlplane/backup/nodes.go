package backup

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"slices"

	clientv3 "go.etcd.io/etcd/client/v3"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/client-go/kubernetes/scheme"

	"kelp/internal/contract/member"
	"kelp/internal/contract/plan"
	"kelp/internal/contract/snapshot"
	"kelp/internal/node/controlplane/configure"
	"kelp/internal/node/daemons/nodeapi"
)

// settleNodes makes this node the only member. The Nodes of those that are to join again
// stay, with their labels, taints and pods, and the rest go.
func settleNodes(ctx context.Context, n *plan.Node, etcd *clientv3.Client) error {
	var expected []string
	names, err := os.ReadFile(snapshot.PendingNodes)
	if err == nil {
		err = json.Unmarshal(names, &expected)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	others, err := otherNodes(ctx, n, etcd)
	if err != nil {
		return err
	}
	for _, name := range others {
		if slices.Contains(expected, name) {
			err = editNode(ctx, etcd, name, vacate)
		} else {
			_, err = etcd.Delete(ctx, nodeKeys+name)
		}
		if err != nil {
			return err
		}
	}
	return editNode(ctx, etcd, n.Name, func(node *corev1.Node) {
		if m, _ := member.FromNode(node.Name, node.Annotations); m.Index != n.Index {
			dropPlace(node)
		}
	})
}

// dropPlace takes from a Node its place among the members. The API would not let its
// slice of the pod range change.
func dropPlace(node *corev1.Node) {
	node.Spec.PodCIDR, node.Spec.PodCIDRs, node.Status.Addresses = "", nil, nil
	for _, name := range append([]string{member.EndpointAnnotation}, member.Guarded...) {
		delete(node.Annotations, name)
	}
}

// vacate leaves a Node to the next node that joins under its name, in any role.
func vacate(node *corev1.Node) {
	dropPlace(node)
	delete(node.Labels, "node-role.kubernetes.io/control-plane")
	delete(node.Annotations, nodeapi.RegistryAnnotation)
	// The labels and taints are no longer those of a config, which would take them back.
	delete(node.Annotations, configure.AppliedAnnotation)
	metav1.SetMetaDataAnnotation(&node.ObjectMeta, member.VacantAnnotation, "true")
}

func editNode(ctx context.Context, etcd *clientv3.Client, name string, edit func(*corev1.Node)) error {
	key := nodeKeys + name
	found, err := etcd.Get(ctx, key)
	if err != nil || len(found.Kvs) == 0 {
		return err
	}
	codec := protobuf.NewSerializer(scheme.Scheme, scheme.Scheme)
	var node corev1.Node
	if _, _, err := codec.Decode(found.Kvs[0].Value, nil, &node); err != nil {
		// The user has had Nodes stored in another way. The node gets a new one.
		_, err = etcd.Delete(ctx, key)
		return err
	}
	node.APIVersion, node.Kind = "v1", "Node"
	edit(&node)
	value, err := runtime.Encode(codec, &node)
	if err == nil {
		_, err = etcd.Put(ctx, key, string(value))
	}
	return err
}
