package kubelet

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/kubernetes/pkg/kubelet"
	"k8s.io/kubernetes/pkg/kubelet/volumemanager"
	"k8s.io/kubernetes/pkg/kubelet/volumemanager/populator"
	volumeutil "k8s.io/kubernetes/pkg/volume/util"

	"kelp/internal/sys/private"
)

const (
	// These are upstream's: how often its loops run, and how often a pod looks for its volumes.
	volumePeriod, mountPeriod = 100 * time.Millisecond, 300 * time.Millisecond
	// emptyPeriod is how often the loops run on a node without pods.
	emptyPeriod = time.Second
)

// mountPromptly mounts a new pod's volumes at once. Upstream has one loop that notices the
// pod, a second that mounts, and a third in which the pod waits, and each sleeps for a fixed time.
// kelp takes the sleeps out of the first two, and has them wait in calls that they make once a pass.
func mountPromptly(deps *kubelet.Dependencies) {
	deps.Options = append(deps.Options, func(k *kubelet.Kubelet) {
		manager := private.Field[volumemanager.VolumeManager](k, "volumeManager")
		*manager = newPromptMounts(*manager)
	})
}

type promptMounts struct {
	volumemanager.VolumeManager
	// newPod wakes the first loop, and populated the second.
	newPod, populated wakeup
}

func newPromptMounts(upstream volumemanager.VolumeManager) *promptMounts {
	m := &promptMounts{upstream, make(wakeup, 1), make(wakeup, 1)}
	first := private.Value(upstream, "desiredStateOfWorldPopulator").Interface()
	pods := private.Field[populator.PodManager](first, "podManager")
	*pods = &pacedPods{PodManager: *pods, mounts: m}

	second := private.Value(upstream, "reconciler").Interface()
	hasAddedPods := private.Field[func() bool](second, "populatorHasAddedPods")
	ask := *hasAddedPods
	*hasAddedPods = func() bool {
		m.populated.await(emptyPeriod) // The first loop may hang in a call to the API.
		return ask()
	}
	for _, loop := range []any{first, second} {
		*private.Field[time.Duration](loop, "loopSleepDuration") = time.Nanosecond
	}
	return m
}

// pacedPods is what the first loop asks at the start of each pass, and so after the one before.
type pacedPods struct {
	populator.PodManager
	mounts *promptMounts
	// period is the time from one pass to the next.
	period time.Duration
}

func (p *pacedPods) GetPods() []*corev1.Pod {
	p.mounts.populated.send()
	p.mounts.newPod.await(p.period)
	pods := p.PodManager.GetPods()
	if p.period = volumePeriod; len(pods) == 0 {
		p.period = emptyPeriod
	}
	return pods
}

// WaitForAttachAndMount puts off upstream's first look until the volumes are there,
// or until it would look again. That look still decides.
func (m *promptMounts) WaitForAttachAndMount(ctx context.Context, pod *corev1.Pod) error {
	mounts, devices, _ := volumeutil.GetPodVolumeNames(pod, false)
	name, wanted := volumeutil.GetUniquePodName(pod), len(mounts.Union(devices))
	missing := func() bool { return len(m.GetMountedVolumesForPod(name)) < wanted }
	// A volume needs one pass to count as attached, and another to be mounted. The
	// passes and the looks come ever more slowly, since a hundred pods may be waiting.
	for began, nextPass := time.Now(), time.Duration(0); missing() && ctx.Err() == nil && time.Since(began) < mountPeriod; {
		waited := time.Since(began)
		if waited >= nextPass {
			m.newPod.send()
			nextPass = 2*waited + time.Millisecond
		}
		time.Sleep(time.Millisecond + waited/4)
	}
	return m.VolumeManager.WaitForAttachAndMount(ctx, pod)
}

// A wakeup holds at most one signal.
type wakeup chan struct{}

func (w wakeup) send() {
	select {
	case w <- struct{}{}:
	default:
	}
}

func (w wakeup) await(limit time.Duration) {
	select {
	case <-w:
	case <-time.After(limit):
	}
}
