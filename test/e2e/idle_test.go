//go:build e2e

package e2e

import "testing"

func TestAnIdleClusterWakesLessButItsPodsDoNot(t *testing.T) {
	t.Parallel()
	s := newCluster(t, clusterSpec{})
	usual := s.run("cat /proc/self/timerslack_ns")
	// These are the control plane and the node process.
	s.eventually(`[ "$(kelp shell -- sh -c 'cat /proc/[0-9]*/timerslack_ns' | grep -cx 100000000)" = 2 ]`)
	s.startPod("late", "registry.test/toolbox:1")
	s.equals("kubectl exec late -- cat /proc/self/timerslack_ns", usual)
}
