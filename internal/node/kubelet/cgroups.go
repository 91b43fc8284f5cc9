package kubelet

import (
	"github.com/google/cadvisor/lib/model"
	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"
	"k8s.io/kubernetes/cmd/kubelet/app/options"
	"k8s.io/kubernetes/pkg/kubelet"
	"k8s.io/kubernetes/pkg/kubelet/cadvisor"

	"kelp/internal/contract/plan"
	"kelp/internal/node/kubelet/containerstats"
	"kelp/internal/sys/cgroup"
)

// fullCgroups reports whether the node has the controllers that upstream's
// tree of QoS classes cannot do without.
func fullCgroups(n *plan.Node) bool { return n.Controls(cgroup.CPU) && n.Controls(cgroup.Memory) }

// withCgroups leaves the pods' cgroups to upstream where that can manage them.
func withCgroups(c *kubeletv1beta1.KubeletConfiguration, n *plan.Node) *kubeletv1beta1.KubeletConfiguration {
	if fullCgroups(n) {
		c.CgroupsPerQOS, c.EnforceNodeAllocatable = new(true), []string{"pods"}
	}
	return c
}

// useCgroups fits the kubelet's parts to the controllers that the node has.
func useCgroups(s *options.KubeletServer, deps *kubelet.Dependencies, n *plan.Node) {
	if n.Controls(cgroup.Memory) {
		deps.CAdvisorInterface = cgroupFigures{deps.CAdvisorInterface}
	}
	if len(n.Cgroups) > 0 && !fullCgroups(n) {
		usePartialCgroups(s, deps, n)
	}
}

// cgroupFigures answers for the cgroups below the root, such as that of all
// pods, by which the kubelet evicts. The root stays the whole machine, since
// the user's other programs take from the same memory.
type cgroupFigures struct{ cadvisor.Interface }

func (f cgroupFigures) ContainerInfoV2(name string, o model.RequestOptions) (map[string]model.ContainerInfo, error) {
	if name == "/" {
		return f.Interface.ContainerInfoV2(name, o)
	}
	info, err := containerstats.Cgroup(name)
	if err != nil {
		return nil, err
	}
	return map[string]model.ContainerInfo{name: *info}, nil
}
