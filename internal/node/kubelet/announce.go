package kubelet

import (
	"context"
	"encoding/json"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"kelp/internal/contract/member"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/addon/storage"
	"kelp/internal/node/component/client"
)

// announceTime is how long a stop waits for an API that may be away.
const announceTime = 2 * time.Second

// announceStop tells the cluster to send this node no more pods.
func announceStop(ctx context.Context, n *plan.Node) {
	if n.Member == nil || n.Role.IsMixed() {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, announceTime)
	defer cancel()
	// If this fails, the cluster notices the silence.
	_ = patchOwnNode(ctx, n.Name, map[string]any{"annotations": map[string]any{member.StoppedAnnotation: "true"}})
}

// AnnounceStart takes back the last stop, and says which shared folder the node has.
// It waits until the Node is there.
func AnnounceStart(ctx context.Context, n *plan.Node) error {
	api, err := client.New(nodefs.Kubelet)
	if err != nil {
		return err
	}
	return new(client.Startup).Await(ctx, "the node to register", func(ctx context.Context) error {
		node, err := api.CoreV1().Nodes().Get(ctx, n.Name, metav1.GetOptions{})
		if err != nil || node.Annotations[member.StoppedAnnotation] == "" && node.Labels[storage.FolderLabel] == n.SharedFolderID {
			return err
		}
		labels := map[string]any{storage.FolderLabel: nil}
		if n.SharedFolderID != "" {
			labels[storage.FolderLabel] = n.SharedFolderID
		}
		return patchOwnNode(ctx, n.Name, map[string]any{"labels": labels, "annotations": map[string]any{member.StoppedAnnotation: nil}})
	})
}

func patchOwnNode(ctx context.Context, name string, metadata map[string]any) error {
	api, err := client.New(nodefs.Kubelet)
	if err != nil {
		return err
	}
	patch, _ := json.Marshal(map[string]any{"metadata": metadata})
	_, err = api.CoreV1().Nodes().Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}
