package node

import (
	"k8s.io/kubernetes/pkg/kubelet"
	"k8s.io/kubernetes/pkg/kubelet/cm"
)

// wrapManager replaces the container manager that upstream is going to build.
func wrapManager(deps *kubelet.Dependencies, wrap func(cm.ContainerManager) cm.ContainerManager) {
	// This is upstream's one call between building the manager and using it.
	apply := deps.OOMAdjuster.ApplyOOMScoreAdj
	deps.OOMAdjuster.ApplyOOMScoreAdj = func(pid, score int) error {
		deps.OOMAdjuster.ApplyOOMScoreAdj = apply
		deps.ContainerManager = wrap(deps.ContainerManager)
		return apply(pid, score)
	}
}
