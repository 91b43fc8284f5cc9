package kubelet

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/kubernetes/pkg/kubelet"
	"k8s.io/kubernetes/pkg/kubelet/cm"
	volumeutil "k8s.io/kubernetes/pkg/volume/util"
)

// awaitMountsClosely starts a pod sooner. Upstream looks for a new pod's volumes
// once, before they can be there, and then only every 300 ms, though they take
// about 100. So kelp puts off that first look until they are on disk. The look
// still decides, so a wrong guess costs only time.
func awaitMountsClosely(deps *kubelet.Dependencies, kubeletRoot string) {
	wrapManager(deps, func(upstream cm.ContainerManager) cm.ContainerManager {
		return mountWaitManager{upstream, filepath.Join(kubeletRoot, "pods")}
	})
}

type mountWaitManager struct {
	cm.ContainerManager
	pods string
}

func (m mountWaitManager) NewPodContainerManager() cm.PodContainerManager {
	return &mountWait{PodContainerManager: m.ContainerManager.NewPodContainerManager(), pods: m.pods}
}

// A mountWait lasts for one sync of one pod.
type mountWait struct {
	cm.PodContainerManager
	pods string
	once sync.Once
}

// Exists is the last call of a sync, before that look, that reaches kelp.
func (w *mountWait) Exists(pod *corev1.Pod) bool {
	w.once.Do(func() {
		const step, upstreamStep = 5 * time.Millisecond, 300 * time.Millisecond
		volumes := filepath.Join(w.pods, string(pod.UID), "volumes")
		signs := mountSigns(pod)
		mounted := func(context.Context) (bool, error) {
			signs = slices.DeleteFunc(signs, func(sign string) bool {
				_, err := os.Lstat(filepath.Join(volumes, sign))
				return err == nil
			})
			return len(signs) == 0, nil
		}
		// The kubelet makes this folder next; a volume would make it with a wider mode.
		if done, _ := mounted(context.Background()); done || os.MkdirAll(volumes, 0o750) != nil {
			return
		}
		if wait.PollUntilContextTimeout(context.Background(), step, upstreamStep, false, mounted) == nil {
			time.Sleep(step) // for the kubelet to take note
		}
	})
	return w.PodContainerManager.Exists(pod)
}

// mountSigns are the paths that appear as the pod's volumes become ready. There
// are none if one of them is of a kind that gives no sign.
func mountSigns(pod *corev1.Pod) (signs []string) {
	used, devices, _ := volumeutil.GetPodVolumeNames(pod, false)
	for _, v := range pod.Spec.Volumes {
		plugin, last := "", "..data"
		switch {
		case !used.Has(v.Name) && !devices.Has(v.Name):
			continue
		case v.Projected != nil:
			plugin = "projected"
		case v.ConfigMap != nil:
			plugin = "configmap"
		case v.Secret != nil:
			plugin = "secret"
		case v.DownwardAPI != nil:
			plugin = "downward-api"
		case v.EmptyDir != nil:
			plugin, last = "empty-dir", ""
		default:
			return nil
		}
		signs = append(signs, filepath.Join("kubernetes.io~"+plugin, v.Name, last))
	}
	return signs
}
