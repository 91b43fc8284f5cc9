//go:build e2e

package e2e

import (
	"fmt"
	"testing"
)

// hold is a shell command that keeps about this many MiB for good: dd fills its
// buffer, and waits for a reader that never reads.
func hold(mib int) string {
	return fmt.Sprintf("dd if=/dev/zero bs=%dM count=1 | sleep 86400", mib)
}

func TestNoCgroupsKillsAContainerOverItsMemoryLimit(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	s.prints("kelp status", "CPU limits are not enforced", "memory limits are checked")
	s.createPod("pod", fmt.Sprintf(`restartPolicy: Never
terminationGracePeriodSeconds: 1
containers:
- {name: sum, image: &image registry.test/toolbox:1, resources: &limit {limits: {memory: 64Mi}}, command: [sh, -c, '%s & %[1]s']}
- name: forks
  image: *image
  resources: *limit
  command: [sh, -c, 'x=$(yes | head -c 10000000); for i in $(seq 12); do (sleep 86400; :) & done; touch /tmp/forked; wait']
- {name: killed, image: *image, resources: *limit, command: [sh, -c, 'exit 137']}
- {name: late, image: *image, resources: *limit}`, hold(40)))
	state := func(container, field string) string {
		return fmt.Sprintf(`kubectl get pod pod -o jsonpath='{.status.containerStatuses[?(@.name=="%s")].state.%s}'`, container, field)
	}
	s.eventually(state("sum", "terminated"), `"reason":"OOMKilled"`, `"exitCode":137`)
	s.eventually(state("killed", "terminated"), `"reason":"Error"`)
	s.eventually("kubectl exec pod -c forks -- ls /tmp/forked")
	s.eventually(state("late", "running"), "startedAt")
	s.fails(`kubectl exec pod -c late -- sh -c '` + hold(100) + `'`)
	s.eventually(state("late", "terminated"), `"reason":"OOMKilled"`)
	// Its processes share their 10 MB, which must count once.
	s.run("kubectl exec pod -c forks -- sleep 2")
}

func TestNoCgroupsResizesInPlace(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	s.startPodSpec("pod", `restartPolicy: Never
containers: [{name: c, image: registry.test/toolbox:1, resources: {requests: {cpu: 10m, memory: 16Mi}, limits: {memory: 32Mi}}}]`)
	resize := func(cpu, memory string) {
		s.run(fmt.Sprintf(`kubectl patch pod pod --subresource resize -p '{"spec": {"containers": [{"name": "c",
			"resources": {"requests": {"cpu": "%s"}, "limits": {"memory": "%s"}}}]}}'`, cpu, memory))
	}
	const inForce = "kubectl get pod pod -o jsonpath='{.status.containerStatuses[0].resources}'"
	resize("20m", "256Mi")
	s.eventually(inForce, `"cpu":"20m"`, `"memory":"256Mi"`)
	s.run(`kubectl exec pod -- sh -c '(` + hold(64) + `) >/dev/null 2>&1 & sleep 2'`)
	s.eventually("kubectl exec pod -- sh -c 'cat /proc/$(pidof dd)/status' | awk '/RssAnon/ && $2 > 64000 { print \"full\" }'", "full")

	resize("20m", "48Mi")
	s.eventually("kubectl get pod pod -o jsonpath='{.status.conditions}'", "below current usage")
	resize("20m", "128Mi")
	s.eventually(inForce, `"memory":"128Mi"`)
	s.fails(`kubectl exec pod -- sh -c '` + hold(100) + `'`)
	s.eventually("kubectl get pod pod -o jsonpath='{.status.containerStatuses[0].state}'", "OOMKilled")
}
