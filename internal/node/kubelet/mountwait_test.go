package kubelet

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/kubernetes/pkg/kubelet/volumemanager/populator"
)

type fixedPods struct {
	populator.PodManager
	pods []*corev1.Pod
}

func (f *fixedPods) GetPods() []*corev1.Pod { return f.pods }

func TestTheVolumeLoopsRunForANewPodAndOtherwiseRest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := &promptMounts{newPod: make(wakeup, 1), populated: make(wakeup, 1)}
		node := &fixedPods{}
		loop := &pacedPods{PodManager: node, mounts: m}
		pass := func(when string, want time.Duration) {
			t.Helper()
			began := time.Now()
			if loop.GetPods(); time.Since(began) != want {
				t.Errorf("%s, a pass waited %v, want %v", when, time.Since(began), want)
			}
			ctx, cancel := context.WithTimeout(t.Context(), time.Nanosecond)
			defer cancel()
			select {
			case <-m.populated:
			case <-ctx.Done():
				t.Errorf("%s, the loop that mounts was not woken", when)
			}
		}
		pass("at the start", 0)
		pass("with no pods", emptyPeriod)
		node.pods = []*corev1.Pod{{}}
		m.newPod.send()
		pass("for a new pod", 0)
		pass("with a pod", volumePeriod)
	})
}
