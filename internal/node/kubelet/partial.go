package kubelet

import (
	"errors"
	"os"
	"path"
	"strings"
	"syscall"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"
	"k8s.io/kubernetes/cmd/kubelet/app/options"
	"k8s.io/kubernetes/pkg/kubelet"
	"k8s.io/kubernetes/pkg/kubelet/cm"

	"kelp/internal/contract/plan"
	"kelp/internal/sys/cgroup"
)

const podsCgroup = "kubepods"

// usePartialCgroups gives pods cgroups on a node that lacks the cpu or the
// memory controller. Upstream's manager writes to both, and does not start
// again if it cannot, so it is built without cgroups and gets them from here.
func usePartialCgroups(s *options.KubeletServer, deps *kubelet.Dependencies, n *plan.Node) {
	wrapManager(deps, func(upstream cm.ContainerManager) cm.ContainerManager {
		s.CgroupsPerQOS = true // So that the kubelet removes the cgroups of pods that are gone.
		return partialManager{upstream, partialPods{
			cgroups: cm.NewCgroupManager(klog.Background(), upstream.GetMountedSubsystems(), "cgroupfs"),
			config:  upstream.GetNodeConfig(), node: n,
		}}
	})
}

type partialManager struct {
	cm.ContainerManager
	pods partialPods
}

func (m partialManager) NewPodContainerManager() cm.PodContainerManager { return m.pods }

// partialPods keeps one cgroup for each pod, with the limits that the node has
// controllers for. The QoS classes get none, having no limit to share.
type partialPods struct {
	cgroups cm.CgroupManager
	config  cm.NodeConfig
	node    *plan.Node
}

func (p partialPods) GetPodContainerName(pod *corev1.Pod) (cm.CgroupName, string) {
	name := cm.CgroupName{podsCgroup, cm.GetPodCgroupNameSuffix(pod.UID)}
	return name, name.ToCgroupfs()
}

func (p partialPods) name(pod *corev1.Pod) cm.CgroupName {
	name, _ := p.GetPodContainerName(pod)
	return name
}

func (p partialPods) Exists(pod *corev1.Pod) bool { return p.cgroups.Exists(p.name(pod)) }

func (p partialPods) EnsureExists(log klog.Logger, pod *corev1.Pod) error {
	if p.Exists(pod) {
		return nil
	}
	limits := p.wanted(pod)
	if p.config.PodPidsLimit > 0 {
		limits.PidsLimit = &p.config.PodPidsLimit
	}
	return p.cgroups.Create(log, &cm.CgroupConfig{Name: p.name(pod), ResourceParameters: p.possible(*limits)})
}

func (p partialPods) wanted(pod *corev1.Pod) *cm.ResourceConfig {
	return cm.ResourceConfigForPod(pod, p.config.EnforceCPULimits, uint64(p.config.CPUCFSQuotaPeriod.Microseconds()), false, p.config.MemoryReservationPolicy)
}

func (p partialPods) possible(r cm.ResourceConfig) *cm.ResourceConfig {
	if !p.node.Controls(cgroup.CPU) {
		r.CPUShares, r.CPUQuota, r.CPUPeriod = nil, nil, nil
	}
	if !p.node.Controls(cgroup.Memory) {
		r.Memory, r.Unified = nil, nil
	}
	if !p.node.Controls(cgroup.PIDs) {
		r.PidsLimit = nil
	}
	return &r
}

// GetPodCgroupConfig reports a limit that has no controller as the pod wants it.
func (p partialPods) GetPodCgroupConfig(pod *corev1.Pod, resource corev1.ResourceName) (*cm.ResourceConfig, error) {
	if p.node.Controls(string(resource)) {
		return p.cgroups.GetCgroupConfig(p.name(pod), resource)
	}
	return asWanted(pod, resource, p.config), nil
}

func (p partialPods) SetPodCgroupConfig(log klog.Logger, pod *corev1.Pod, r *cm.ResourceConfig) error {
	return p.cgroups.SetCgroupConfig(log, p.name(pod), p.possible(*r))
}

func (p partialPods) GetPodCgroupMemoryUsage(pod *corev1.Pod) (uint64, error) {
	if !p.node.Controls(cgroup.Memory) {
		return 0, nil
	}
	usage, err := p.cgroups.MemoryUsage(p.name(pod))
	return uint64(usage), err
}

func (p partialPods) ReduceCPULimits(log klog.Logger, name cm.CgroupName) error {
	if !p.node.Controls(cgroup.CPU) {
		return nil
	}
	return p.cgroups.ReduceCPULimits(log, name)
}

func (p partialPods) Destroy(log klog.Logger, name cm.CgroupName) error {
	for _, pid := range p.cgroups.Pids(log, name) {
		_ = syscall.Kill(pid, syscall.SIGKILL) // If one stays, so does the cgroup, and the kubelet tries again.
	}
	return p.cgroups.Destroy(log, &cm.CgroupConfig{Name: name})
}

func (p partialPods) IsPodCgroup(cgroupfs string) (bool, types.UID) {
	uid, ok := strings.CutPrefix(cgroupfs, "/"+podsCgroup+"/"+cm.GetPodCgroupNameSuffix(""))
	if !ok || strings.Contains(uid, "/") {
		return false, ""
	}
	return true, types.UID(uid)
}

func (p partialPods) GetAllPodsFromCgroups(klog.Logger) (map[types.UID]cm.CgroupName, error) {
	entries, err := os.ReadDir(path.Join(cgroup.Mount, podsCgroup))
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, err
	}
	pods := map[types.UID]cm.CgroupName{}
	for _, entry := range entries {
		name := cm.CgroupName{podsCgroup, entry.Name()}
		if ok, uid := p.IsPodCgroup(name.ToCgroupfs()); ok && entry.IsDir() {
			pods[uid] = name
		}
	}
	return pods, nil
}
