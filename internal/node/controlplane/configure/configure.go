// Package configure carries out a setup.Request, as the admin.
package configure

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	applycorev1 "k8s.io/client-go/applyconfigurations/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/retry"

	"kelp/internal/contract/config"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/contract/setup"
	"kelp/internal/node/component/client"
	"kelp/internal/node/daemons/nodeapi"
	"kelp/internal/node/kubelet"
)

// manager owns, in the API's records, the fields that come from the config.
const manager = "kelp-config"

// Run reads a request and carries it out. If an object is refused, no manifest's object has changed.
func Run(ctx context.Context, n *plan.Node, input io.Reader) error {
	request, err := setup.Format.Read(input)
	if err != nil {
		return err
	}
	api, err := client.New(nodefs.Admin)
	if err != nil {
		return err
	}
	// The nodes come first, since the manifests' pods are scheduled by them.
	for name, settings := range request.Nodes {
		var port string
		if name == n.Name && request.Registry.Enabled {
			port = fmt.Sprint(request.Registry.Port)
		}
		if err := updateNode(ctx, api, name, settings, port); err != nil {
			return fmt.Errorf("label the node %s: %w", name, err)
		}
	}
	if err := announceRegistry(ctx, api, n.Name, request.Registry); err != nil {
		return fmt.Errorf("announce the registry: %w", err)
	}
	return applyManifests(ctx, request.Objects)
}

// AppliedAnnotation has the settings that a Node last got, so that the next ones can take them back.
const AppliedAnnotation = "kelp/applied-settings"

func updateNode(ctx context.Context, api kubernetes.Interface, name string, wanted config.NodeSettings, registryPort string) error {
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		node, err := api.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		applySettings(node, wanted)
		if node.Annotations[nodeapi.RegistryAnnotation] = registryPort; registryPort == "" {
			delete(node.Annotations, nodeapi.RegistryAnnotation)
		}
		_, err = api.CoreV1().Nodes().Update(ctx, node, metav1.UpdateOptions{FieldManager: manager})
		return err
	})
}

func applySettings(node *corev1.Node, wanted config.NodeSettings) {
	var earlier config.NodeSettings
	_ = json.Unmarshal([]byte(node.Annotations[AppliedAnnotation]), &earlier) // With none, nothing is taken back.
	for key := range earlier.Labels {
		delete(node.Labels, key)
	}
	maps.Copy(node.Labels, wanted.Labels)
	node.Spec.Taints = append(slices.DeleteFunc(node.Spec.Taints, func(t corev1.Taint) bool {
		return slices.ContainsFunc(slices.Concat(earlier.Taints, wanted.Taints), config.Taint{Key: t.Key, Effect: string(t.Effect)}.Same)
	}), kubelet.Taints(wanted)...)
	applied, _ := json.Marshal(wanted) // Strings cannot fail.
	metav1.SetMetaDataAnnotation(&node.ObjectMeta, AppliedAnnotation, string(applied))
}

// announceRegistry keeps the ConfigMap by which tools find a local registry; see KEP-1755.
func announceRegistry(ctx context.Context, api kubernetes.Interface, own string, r config.LocalRegistry) error {
	const name, key = "local-registry-hosting", "localRegistryHosting.v1"
	public := api.CoreV1().ConfigMaps(metav1.NamespacePublic)
	if r.Enabled {
		text := fmt.Sprintf("host: %q\nhostFromContainerRuntime: %[1]q\n", r.Host())
		_, err := public.Apply(ctx, applycorev1.ConfigMap(name, metav1.NamespacePublic).WithData(map[string]string{key: text}), metav1.ApplyOptions{FieldManager: registryManager, Force: true})
		return err
	}
	nodes, err := api.CoreV1().Nodes().List(ctx, metav1.ListOptions{LabelSelector: "node-role.kubernetes.io/control-plane"})
	if err != nil || slices.ContainsFunc(nodes.Items, func(node corev1.Node) bool {
		return node.Name != own && node.Annotations[nodeapi.RegistryAnnotation] != ""
	}) {
		return err
	}
	// The user may announce a registry of their own.
	old, err := public.Get(ctx, name, metav1.GetOptions{})
	if err == nil && slices.ContainsFunc(old.ManagedFields, func(f metav1.ManagedFieldsEntry) bool { return f.Manager == registryManager }) {
		err = public.Delete(ctx, name, metav1.DeleteOptions{})
	}
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

const registryManager = "kelp-registry"
