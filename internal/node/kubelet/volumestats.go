package kubelet

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/kubernetes/pkg/volume"
)

// omitDiskFigures gives local volumes no metrics. Upstream takes each for a file
// system of its own, and would report the use of the user's whole disk as the
// claim's. Counting a folder instead would walk all its files every minute.
func omitDiskFigures(plugins []volume.VolumePlugin) []volume.VolumePlugin {
	for i, plugin := range plugins {
		if plugin.GetPluginName() == "kubernetes.io/local-volume" {
			plugins[i] = unmeasuredPlugin{plugin.(localPlugin)}
		}
	}
	return plugins
}

type unmeasuredPlugin struct{ localPlugin }

func (p unmeasuredPlugin) NewMounter(spec *volume.Spec, pod *corev1.Pod) (volume.Mounter, error) {
	mounter, err := p.localPlugin.NewMounter(spec, pod)
	if err != nil {
		return nil, err
	}
	return unmeasuredVolume{mounter}, nil
}

type unmeasuredVolume struct{ volume.Mounter }

func (unmeasuredVolume) GetMetrics() (*volume.Metrics, error) {
	return nil, volume.NewNotSupportedError()
}
