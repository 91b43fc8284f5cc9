package kubelet

import (
	"errors"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/kubernetes/pkg/volume"

	"kelp/internal/node/addon/storage"
)

// unusable are upstream's volume plugins that need the host's root, with why.
var unusable = map[string]string{
	"kubernetes.io/nfs":   "NFS volumes cannot work on a rootless node, since only the host's root may mount NFS; mount the share on the host and pass it in with kelp up --mount",
	"kubernetes.io/iscsi": "iSCSI: " + storage.NoBlockDevices,
	"kubernetes.io/fc":    "Fibre Channel: " + storage.NoBlockDevices,
}

// refuseUnusableVolumes makes those plugins give the pod an event with the
// cause, where they would fail with a missing program or a bare EPERM.
func refuseUnusableVolumes(plugins []volume.VolumePlugin) []volume.VolumePlugin {
	for i, plugin := range plugins {
		if why, ok := unusable[plugin.GetPluginName()]; ok {
			plugins[i] = refusing{plugin, why}
		}
	}
	return plugins
}

type refusing struct {
	volume.VolumePlugin
	why string
}

func (r refusing) NewMounter(*volume.Spec, *corev1.Pod) (volume.Mounter, error) {
	return nil, errors.New(r.why)
}
