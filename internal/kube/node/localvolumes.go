package node

import (
	"fmt"
	"path/filepath"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/kubernetes/pkg/volume"

	"kelp/internal/config"
	"kelp/internal/subpath"
)

// localPlugin is all that upstream's plugin for local volumes is.
type localPlugin interface {
	volume.PersistentVolumePlugin
	volume.BlockVolumePlugin
	volume.NodeExpandableVolumePlugin
	volume.DeviceMountableVolumePlugin
}

// spareUserMounts refuses a local volume in a user's mount to a pod with
// hostUsers: false. The runtime would too, but only after the kubelet had
// given the user's files to the pod's fsGroup.
func spareUserMounts(plugins []volume.VolumePlugin, mounts []config.Mount) []volume.VolumePlugin {
	for i, plugin := range plugins {
		if plugin.GetPluginName() == "kubernetes.io/local-volume" {
			plugins[i] = sparing{plugin.(localPlugin), mounts}
		}
	}
	return plugins
}

type sparing struct {
	localPlugin
	mounts []config.Mount
}

func (s sparing) NewMounter(spec *volume.Spec, pod *corev1.Pod) (volume.Mounter, error) {
	if pv, hostUsers := spec.PersistentVolume, pod.Spec.HostUsers; pv != nil && pv.Spec.Local != nil && hostUsers != nil && !*hostUsers {
		path, _ := filepath.EvalSymlinks(pv.Spec.Local.Path) // Upstream reports one that is missing.
		for _, m := range s.mounts {
			if top, err := filepath.EvalSymlinks(m.Node); err == nil && path != "" && (subpath.Within(path, top) || subpath.Within(top, path)) {
				return nil, fmt.Errorf("%s cannot be given to a pod with hostUsers: false: it is on the host's disk, which the node cannot ID-map, "+
					"and kelp changes no owners in a --mount; use a claim of the default StorageClass, or remove hostUsers: false", path)
			}
		}
	}
	return s.localPlugin.NewMounter(spec, pod)
}
