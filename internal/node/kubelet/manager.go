package kubelet

import (
	"sync"

	"k8s.io/kubernetes/pkg/kubelet"
	"k8s.io/kubernetes/pkg/kubelet/cm"
)

// wrapManager replaces the container manager that upstream is going to build.
// Each wrapper gets the result of those that were added before it.
func wrapManager(deps *kubelet.Dependencies, wrap func(cm.ContainerManager) cm.ContainerManager) {
	// This is upstream's one call between building the manager and using it.
	earlier := deps.OOMAdjuster.ApplyOOMScoreAdj
	var once sync.Once
	deps.OOMAdjuster.ApplyOOMScoreAdj = func(pid, score int) error {
		err := earlier(pid, score)
		once.Do(func() { deps.ContainerManager = wrap(deps.ContainerManager) })
		return err
	}
}
