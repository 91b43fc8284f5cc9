package kubelet

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/kubernetes/pkg/volume"
	volumeutil "k8s.io/kubernetes/pkg/volume/util"

	"kelp/internal/contract/plan"
)

// explainMissingIDs refuses a pod's token with the cause when the node lacks
// the ID that is to own it. The runtime would say so too, but upstream gets no
// further than the token's chown, and reports only "invalid argument".
func explainMissingIDs(plugins []volume.VolumePlugin, n *plan.Node) []volume.VolumePlugin {
	for i, plugin := range plugins {
		if plugin.GetPluginName() == "kubernetes.io/projected" && n.UIDs > 1 {
			plugins[i] = explaining{plugin, n}
		}
	}
	return plugins
}

type explaining struct {
	volume.VolumePlugin
	node *plan.Node
}

func (e explaining) NewMounter(spec *volume.Spec, pod *corev1.Pod) (volume.Mounter, error) {
	beyond := func(what string, id int64, count uint32) error {
		return fmt.Errorf("%s %d is beyond the IDs of this node, which are 0-%d; use one of those, or ask the admin for more IDs in /etc/subuid and /etc/subgid", what, id, count-1)
	}
	if user := volumeutil.FsUserFrom(pod); user != nil && *user >= int64(e.node.UIDs) {
		return nil, beyond("runAsUser", *user, e.node.UIDs)
	}
	if context := pod.Spec.SecurityContext; context != nil && context.FSGroup != nil && *context.FSGroup >= int64(e.node.GIDs) {
		return nil, beyond("fsGroup", *context.FSGroup, e.node.GIDs)
	}
	return e.VolumePlugin.NewMounter(spec, pod)
}
