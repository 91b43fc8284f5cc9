package kubelet

import (
	"cmp"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"
	"k8s.io/kubernetes/pkg/kubelet"
	"k8s.io/kubernetes/pkg/kubelet/cm"
)

// allowResize lets pods be resized in place on a node without cgroups, where
// upstream gives up because it cannot read the pod's. The containers' new limits
// then reach the monitor.
func allowResize(deps *kubelet.Dependencies) {
	wrapManager(deps, func(upstream cm.ContainerManager) cm.ContainerManager { return resizingManager{upstream} })
}

type resizingManager struct{ cm.ContainerManager }

func (m resizingManager) NewPodContainerManager() cm.PodContainerManager {
	return resizingPods{m.ContainerManager.NewPodContainerManager(), m.GetNodeConfig()}
}

type resizingPods struct {
	cm.PodContainerManager
	config cm.NodeConfig
}

func (p resizingPods) GetPodCgroupConfig(pod *corev1.Pod, resource corev1.ResourceName) (*cm.ResourceConfig, error) {
	return asWanted(pod, resource, p.config), nil
}

func (resizingPods) SetPodCgroupConfig(klog.Logger, *corev1.Pod, *cm.ResourceConfig) error {
	return nil
}

// asWanted is what a cgroup that had the pod's limits would report. The kubelet
// reads each field unchecked, and takes -1 for no limit.
func asWanted(pod *corev1.Pod, resource corev1.ResourceName, config cm.NodeConfig) *cm.ResourceConfig {
	period, none := uint64(config.CPUCFSQuotaPeriod.Microseconds()), new(int64(-1))
	wanted := cm.ResourceConfigForPod(pod, config.EnforceCPULimits, period, false, config.MemoryReservationPolicy)
	if resource == corev1.ResourceMemory {
		return &cm.ResourceConfig{Memory: cmp.Or(wanted.Memory, none)}
	}
	return &cm.ResourceConfig{CPUShares: wanted.CPUShares, CPUQuota: cmp.Or(wanted.CPUQuota, none), CPUPeriod: &period}
}
