//go:build e2e

package e2e

import (
	"fmt"
	"testing"
)

func TestNoCgroupsInABatchJob(t *testing.T) {
	t.Parallel()
	var cpu string
	s := newCluster(t, clusterSpec{prepare: func(s terminal) {
		// Only this test host sees these limits, in the files of both versions.
		terminal{s.Host.Root(), t}.run(`mount -t tmpfs -o mode=755 job /sys/fs/cgroup; cd /sys/fs/cgroup; mkdir memory
			echo $((3 << 30)) | tee memory.max memory/memory.limit_in_bytes`)
		cpu = s.run(`grep -Po 'Cpus_allowed_list:.*\b\K\d+$' /proc/self/status`)
		s.run(fmt.Sprintf("taskset -c %s %s --config kelp.yaml", cpu, upCommand))
	}})

	s.step("the node is as large as the job", func(s terminal) {
		s.equals("kubectl get node kelp -o jsonpath='{.status.capacity.cpu} {.status.capacity.memory}'", "1 3Gi")
		s.eventually("kubectl top node --no-headers | grep -E ' [1-9][0-9]{2}Mi +[0-9]{1,2}%'")
		s.createPod("wide", "containers: [{name: c, image: registry.test/toolbox:1, resources: {requests: {cpu: 1500m}}}]")
		s.awaitEvent("wide", "Insufficient cpu")
	})
	s.step("pods stay on its CPUs", func(s terminal) {
		s.startPod("pod", "registry.test/toolbox:1")
		s.equals("kubectl exec pod -- awk '/Cpus_allowed_list/ { print $2 }' /proc/1/status /proc/self/status", cpu+"\n"+cpu)
	})

	s.step("the metrics API makes way for the user's own", func(s terminal) {
		// This is the list that clients without aggregated discovery read.
		const listed = `kubectl get --raw /apis | jq -r '.groups[].preferredVersion.groupVersion' | grep -E '^(apps|metrics)' | xargs`
		s.equals(listed, "apps/v1 metrics.k8s.io/v1beta1")
		s.run(`kubectl create -f - <<<"$1"`, `apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {name: v1beta1.metrics.k8s.io}
spec:
  {group: metrics.k8s.io, version: v1beta1, groupPriorityMinimum: 100, versionPriority: 100,
   insecureSkipTLSVerify: true, service: {namespace: kube-system, name: metrics-server}}`)
		s.eventually("! kubectl get --raw /apis/metrics.k8s.io/v1beta1/nodes 2>&1", "ServiceUnavailable")
		s.equals(listed, "apps/v1 metrics.k8s.io/v1beta1")
		s.run("kubectl delete apiservice v1beta1.metrics.k8s.io")
		s.eventually("kubectl top node", "kelp")
	})
	s.step("it keeps no namespace from being deleted", func(s terminal) {
		s.eventually("kubectl api-resources")
		s.run("kubectl create namespace brief; kubectl delete namespace brief --timeout " + patience.String())
	})
}
