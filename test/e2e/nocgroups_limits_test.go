//go:build e2e

package e2e

import (
	"fmt"
	"runtime"
	"strings"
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
	s.prints("kelp status", "CPU limits are rounded up to whole cores", "memory limits are checked")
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

// needTwoCores skips a test of CPU limits on a machine where no limit is below the node's size.
func needTwoCores(t *testing.T) {
	if runtime.NumCPU() < 2 {
		t.Skip("this needs two cores")
	}
}

// resize changes the limits of a pod's container c.
func (s terminal) resize(pod, cpu, memory string) {
	s.t.Helper()
	s.run(fmt.Sprintf(`kubectl patch pod %s --subresource resize -p '{"spec": {"containers": [{"name": "c",
		"resources": {"limits": {"cpu": "%s", "memory": "%s"}}}]}}'`, pod, cpu, memory))
}

// small is a container's resources, with requests that leave the node to other tests.
func small(cpu, memory string) string {
	return fmt.Sprintf("resources: {requests: {cpu: 1m, memory: 1Mi}, limits: {cpu: %s, memory: %s}}", cpu, memory)
}

func TestNoCgroupsContainersSeeTheirLimits(t *testing.T) {
	t.Parallel()
	needTwoCores(t)
	for name, c := range map[string]struct {
		cluster *lazyCluster
		spec    string
	}{
		"ordinary":  {shared, "securityContext: {seccompProfile: {type: RuntimeDefault}}"},
		"users":     {shared, "hostUsers: false"},
		"single ID": {singleID, "securityContext: {runAsUser: 1000}"},
	} {
		t.Run(name, func(t *testing.T) {
			s := c.cluster.join(t)
			s.startPodSpec("pod", c.spec+`
terminationGracePeriodSeconds: 1
containers:
- name: c
  image: registry.test/debian:1
  command: [sh, -c, 'echo $(cat /sys/fs/cgroup/memory.max) $(nproc); exec sleep 86400']
  `+small("300m", "64Mi")+`
- {name: free, image: registry.test/debian:1}`)
			// getconf counts as nginx does, and nproc as Go and the JVM do.
			const sees = `kubectl exec pod -c %s -- sh -c 'cd /sys/fs/cgroup; echo $(cat memory.max cpu.max) $(nproc) $(getconf _NPROCESSORS_ONLN)'`
			s.eventually("kubectl logs pod -c c", "67108864 1")
			s.equals(fmt.Sprintf(sees, "c"), "67108864 100000 100000 1 1")
			s.equals(fmt.Sprintf(sees, "free"), fmt.Sprintf("max max 100000 %d %[1]d", runtime.NumCPU()))
			s.equals("kubectl exec pod -c c -- taskset -c 0-1023 nproc", "1")
			s.fails("kubectl exec pod -c c -- sh -c 'echo max >/sys/fs/cgroup/memory.max'", "Read-only")

			s.run(`kubectl exec pod -c c -- sh -c '(` + hold(30) + `) >/dev/null 2>&1 &'`)
			s.eventually(`kubectl exec pod -c c -- cat /sys/fs/cgroup/memory.current | awk '$1 > 30 * 2^20 && $1 < 36 * 2^20 { print "right" }'`, "right")

			const firstProcess = "kubectl exec pod -c c -- grep Cpus_allowed_list /proc/1/status | grep -c '[-,]' || true"
			s.equals(firstProcess, "0")
			s.resize("pod", "1500m", "128Mi")
			s.eventually(fmt.Sprintf(sees, "c"), "134217728 200000 100000 2 2")
			s.equals(firstProcess, "1")
			s.resize("pod", "1", "96Mi")
			s.eventually(fmt.Sprintf(sees, "c"), "100663296 100000 100000 1 1")
			s.equals(firstProcess, "0")
		})
	}
}

func TestNoCgroupsLimitsOfAGVisorPod(t *testing.T) {
	t.Parallel()
	needTwoCores(t)
	s := sharedCluster(t)
	s.startPodSpec("pod", `runtimeClassName: gvisor
restartPolicy: Never
terminationGracePeriodSeconds: 1
containers:
- {name: c, image: registry.test/toolbox:1, `+small("300m", "32Mi")+`}
- {name: other, image: registry.test/toolbox:1, `+small("300m", "32Mi")+`}`)
	const sees = `kubectl exec pod -c c -- sh -c 'cd /sys/fs/cgroup; echo $(cat memory.max memory/memory.limit_in_bytes) $(nproc)'`
	s.equals(sees, "33554432 33554432 1")
	s.resize("pod", "300m", "128Mi")
	s.eventually(sees, "134217728 134217728 1")
	s.run(`kubectl exec pod -c c -- sh -c '(` + hold(64) + `) >/dev/null 2>&1 &'`)
	s.eventually(`kubectl exec pod -c c -- cat /sys/fs/cgroup/memory.current | awk '$1 > 56 * 2^20 && $1 < 80 * 2^20 { print "right" }'`, "right")
	s.fails(`kubectl exec pod -c other -- sh -c '` + hold(64) + `'`)
	s.eventually("kubectl get pod pod -o jsonpath='{.status.containerStatuses[1].state}'", `"reason":"OOMKilled"`, `"exitCode":137`)
	s.equals(sees, "134217728 134217728 1")
}

func TestNoCgroupsLimitsOutliveTheMonitor(t *testing.T) {
	t.Parallel()
	needTwoCores(t)
	s := newUser(t, newHost(t), "ann", ordinary)
	s.reportOnFailure()
	clusterSpec{}.configure(s)
	two := s.run(`grep -Po 'Cpus_allowed_list:\s*\K.*' /proc/self/status | tr , '\n' | while IFS=- read -r a b; do seq $a ${b:-$a}; done | sed -n 1,2p | paste -sd,`)
	s.run(fmt.Sprintf("taskset -c %s %s --config kelp.yaml", two, upCommand))
	// Each container is busy for as long as it has the file /tmp/busy.
	const worker = `image: registry.test/toolbox:1, command: [sh, -c, 'while sleep 0.2; do while [ -e /tmp/busy ]; do :; done; done'], `
	s.startPodSpec("pod", `restartPolicy: Never
terminationGracePeriodSeconds: 1
containers:
- {name: a, `+worker+small("1", "32Mi")+`}
- {name: b, `+worker+small("1", "32Mi")+`}
- {name: c, `+worker+small("1", "32Mi")+`}`)
	s.startPodSpec("late", "containers: [{name: c, "+worker+"resources: {requests: {cpu: 1m, memory: 1Mi}, limits: {memory: 32Mi}}}]")
	s.resize("pod", "1", "128Mi")
	s.eventually("kubectl exec pod -c c -- cat /sys/fs/cgroup/memory.max", "134217728")
	s.restart("containerd")
	coresOf := func(pod, container string) string {
		return s.eventually("kubectl exec " + pod + " -c " + container + " -- awk '/Cpus_allowed_list/ { print $2 }' /proc/1/status")
	}

	s.step("two busy containers do not share a core", func(s terminal) {
		on := map[string][]string{}
		for _, name := range []string{"a", "b", "c"} {
			core := coresOf("pod", name)
			on[core] = append(on[core], name)
		}
		var pair []string
		for core, names := range on {
			if len(on) != 2 || strings.ContainsAny(core, ",-") {
				s.t.Fatalf("want three containers on one core each, of two: %v", on)
			} else if len(names) == 2 {
				pair = names
			}
		}
		s.run(`for c; do kubectl exec pod -c $c -- touch /tmp/busy; done`, pair...)
		waitFor(s.t, func() error {
			if core := coresOf("pod", pair[0]); core == coresOf("pod", pair[1]) {
				return fmt.Errorf("%v share the core %s", pair, core)
			}
			return nil
		})
		s.run(`for c; do kubectl exec pod -c $c -- rm /tmp/busy; done`, pair...)
	})
	s.step("a limit that came later holds against a program's own affinity", func(s terminal) {
		s.resize("late", "1", "32Mi")
		s.eventually("kubectl exec late -- cat /sys/fs/cgroup/cpu.max", "100000 100000")
		s.run("kubectl exec late -- sh -c 'taskset -p -c $0 1; touch /tmp/busy' " + two)
		waitFor(s.t, func() error {
			if cores := coresOf("late", "c"); strings.ContainsAny(cores, ",-") {
				return fmt.Errorf("it is on the cores %s", cores)
			}
			return nil
		})
		s.run("kubectl delete pod late --grace-period 1 --wait=false")
	})
	s.step("memory limits hold, as they were last resized", func(s terminal) {
		s.run(`kubectl exec pod -c c -- sh -c '(` + hold(64) + `) >/dev/null 2>&1 &'`)
		s.fails(`kubectl exec pod -c a -- sh -c '` + hold(64) + `'`)
		s.eventually("kubectl get pod pod -o jsonpath='{.status.containerStatuses[0].state}'", "OOMKilled")
		s.eventually(`kubectl exec pod -c c -- cat /sys/fs/cgroup/memory.current | awk '$1 > 64 * 2^20 { print "full" }'`, "full")
		s.prints("kelp logs containerd --tail 1000", "TaskOOM event")
	})
	s.step("a snapshot pauses a writer, even with no monitor", func(s terminal) {
		s.apply(`{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: claim}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}}`)
		// The shell notes each time that it goes on after a stop.
		s.startPodSpec("writer", `terminationGracePeriodSeconds: 1
volumes: [{name: claim, persistentVolumeClaim: {claimName: claim}}]
containers: [{name: c, image: registry.test/toolbox:1, volumeMounts: [{name: claim, mountPath: /claim}],
  command: [sh, -c, 'trap "echo resumed >>/tmp/log" CONT; touch /tmp/log; while sleep 0.05; do echo >>/claim/a; done']}]`)
		const resumed = "kubectl exec writer -- grep -c resumed /tmp/log"
		s.eventually("kubectl exec writer -- test -e /claim/a")
		s.run("kelp snapshot save --images=false first.kelp")
		first := s.eventually(resumed)
		resume := s.suspend("containerd")
		s.run("kelp snapshot save --images=false second.kelp")
		resume()
		s.eventually(resumed + " | grep -vx " + first)
	})
}
