//go:build vm

package vm

import (
	"fmt"
	"sync"
	"testing"
)

const limited = "resources: {limits: {cpu: 200m, memory: 64Mi}}"

// withPIDLimit is the flag for a cluster whose pods may each have 64 tasks.
const withPIDLimit = ` --config - <<<'{apiVersion: kelp/v1, kubelet: {config: {podPidsLimit: 64}}}'`

// TestCgroups follows one cluster through each mode that a host can offer.
func TestCgroups(t *testing.T) {
	root := asRoot(t)
	s := newUser(root, "ann")
	s.run("kelp doctor", "the kernel enforces CPU, memory and PID limits, in a scope of your systemd", "loginctl enable-linger")
	s.run(up + withPIDLimit)
	s.loadImage()
	k := s.kube()
	k.apply(pod("limited", "", limited) + pod("burstable", "", "resources: {requests: {cpu: 50m}}") + pod("plain", "", ""))
	k.awaitReady("limited", "burstable", "plain")
	s.equals("kelp status -o json | jq -c .cgroups.controllers", `["cpu","memory","pids"]`)

	step(s, k, "the node cannot reach the keeper", func(s login, _ kube) {
		scope := s.run("kelp status -o json | jq -r .cgroups.path", "/user@", "/kelp-kelp-")
		s.equals("for pid in $(cat "+scope+"/kelp-keeper/cgroup.procs); do cat /proc/$pid/comm; done | sort | xargs", "kelp-agent kelp-keeper")
		s.equals("kelp shell -- sh -c 'cd /sys/fs/cgroup; echo */; cat /proc/1/cgroup'", "kubepods/ system/\n0::/system")
		s.run("cat /proc/self/cgroup", "/session-")
	})
	step(s, k, "QoS classes", func(s login, k kube) {
		for name, class := range map[string]string{"limited": "", "burstable": "burstable/", "plain": "besteffort/"} {
			uid := k.run("kubectl get pod " + name + " -o jsonpath={.metadata.uid}")
			s.run("cat $(kelp status -o json | jq -r .cgroups.path)/kelp-node/kubepods/"+class+"pod"+uid+"/cgroup.events", "populated 1")
		}
	})
	step(s, k, "CPU limit", func(_ login, k kube) {
		k.equals(in("limited", "cat /sys/fs/cgroup/cpu.max"), "20000 100000")
		k.eventually(in("limited", `i=0; while [ $i -lt 20000 ]; do i=$((i+1)); done; grep '^nr_throttled [1-9]' /sys/fs/cgroup/cpu.stat`))
	})
	step(s, k, "stats", func(_ login, k kube) {
		k.eventually(`kubectl get --raw /api/v1/nodes/kelp/proxy/stats/summary | jq -e '
			(.pods[] | select(.podRef.name == "limited") | .containers[0]) as $c
			| (.node.systemContainers[] | select(.name == "pods").memory.workingSetBytes) as $pods
			| $c.cpu.usageCoreNanoSeconds > 0 and $c.memory.workingSetBytes > 0
			and $c.memory.workingSetBytes + $c.memory.availableBytes == 64 * 1048576
			and $pods > 0 and $pods < .node.memory.workingSetBytes / 2'`)
	})
	step(s, k, "the node outweighs its pods", func(s login, _ kube) {
		s.equals("cd $(kelp status -o json | jq -r .cgroups.path); cat kelp-keeper/cpu.weight kelp-node/system/cpu.weight | xargs", "10000 10000")
		s.run("kelp status", "podPidsLimit holds for each pod", "before Linux 6.12")
	})
	step(s, k, "containers' metrics", func(_ login, k kube) {
		k.eventually(`scrape=$(kubectl get --raw /api/v1/nodes/kelp/proxy/metrics/cadvisor)
			for container in main ''; do
				for metric in cpu_usage_seconds_total cpu_cfs_throttled_periods_total memory_rss memory_working_set_bytes spec_memory_limit_bytes; do
					grep -E "^container_$metric\{container=\"$container\",.*id=\"/kubepods/pod.*pod=\"limited\"\} (0\.|[1-9])" <<<"$scrape"
				done
			done`)
	})
	step(s, k, "memory limit", func(_ login, k kube) { checkOOM(k) })
	step(s, k, "PID limit", func(_ login, k kube) { checkPIDLimit(k) })
	step(s, k, "resize", func(_ login, k kube) {
		resize(k, "300m", 96)
		k.eventually(in("limited", "cat /sys/fs/cgroup/cpu.max"), "30000 100000")
	})
	step(s, k, "down leaves no scope", func(s login, _ kube) {
		scope := s.run("kelp status -o json | jq -r .cgroups.path")
		s.run("test -d " + quote(scope) + "; kelp down")
		s.eventually("test ! -e " + scope)
	})

	step(s, k, "without cpu, as older systemd delegates", func(s login, k kube) {
		defer s.run("kelp down")
		s.run(inDelegated(root, "memory pids", up+" --mount /sys/fs/cgroup:/host"), "the kernel enforces memory and PID limits; CPU limits are rounded up")
		s.fails("kelp shell -- sh -c 'echo 1 >/host/by-hand/ann/kelp-keeper/cgroup.freeze'", "Read-only")
		k.awaitReady("limited")
		k.run(in("limited", "test ! -e /sys/fs/cgroup/cpu.max"))
		checkPIDLimit(k)
		resize(k, "400m", 80)
		restart(s, "node")
		checkOOM(k)
	})
	step(s, k, "without cgroups, in a job that it must not leave", func(s login, k kube) {
		defer s.run("kelp down")
		s.run("systemd-run --user --scope -q -p MemoryMax=3G "+up+" 2>&1", "pods run without cgroups", "may neither divide nor leave")
		s.run(`cat /sys/fs/cgroup$(cut -d: -f3 /proc/$(pgrep -u $UID -x kelp-keeper)/cgroup)/memory.max`, fmt.Sprint(3<<30))
		k.awaitReady("limited", "plain")
		// This kernel has one kernel.pid_max for the whole machine.
		s.run("kelp status", "podPidsLimit holds only for gVisor pods")
	})
	step(s, k, "without memory, as some boards boot", func(s login, k kube) {
		defer s.run("kelp down")
		s.run(inDelegated(root, "cpu pids", up), "the kernel enforces CPU and PID limits")
		k.awaitReady("limited")
		k.run(in("limited", "grep -x 83886080 /sys/fs/cgroup/memory.max && grep '^[1-9]' /sys/fs/cgroup/cpu.max"))
		checkOOM(k)
	})
}

// inDelegated has the admin delegate a cgroup with these controllers to ann,
// and returns the script that runs command alone in it.
func inDelegated(root login, controllers, command string) string {
	root.run(fmt.Sprintf(`cd /sys/fs/cgroup
		[ ! -d by-hand ] || rmdir by-hand/ann by-hand
		mkdir -p by-hand/ann
		for c in %s; do echo +$c | tee cgroup.subtree_control >by-hand/cgroup.subtree_control; done
		chown ann by-hand/ann{,/cgroup.procs,/cgroup.threads,/cgroup.subtree_control}
		rm -f /run/join; mkfifo -m 666 /run/join
		setsid -f sh -c 'cat /run/join >by-hand/ann/cgroup.procs' >/dev/null 2>&1`, controllers))
	return "exec 2>&1; echo $$ >/run/join; until grep -q by-hand /proc/$$/cgroup; do sleep 1; done; exec " + command
}

func checkOOM(k kube) {
	k.t.Helper()
	checkKilled(k, pod("greedy", "restartPolicy: Never", "command: [dd, if=/dev/zero, of=/dev/null, bs=128M], resources: {limits: {memory: 32Mi}}"))
}

// checkKilled runs the pod greedy, which must be killed for its memory.
func checkKilled(k kube, manifest string) {
	k.t.Helper()
	k.apply(manifest)
	k.eventually("kubectl get pod greedy -o jsonpath={.status.containerStatuses[0].state}", "terminated")
	k.run("kubectl get pod greedy -o jsonpath={.status.containerStatuses[0].state}", "OOMKilled")
	k.run("kubectl delete pod greedy")
}

func checkPIDLimit(k kube) {
	k.t.Helper()
	k.apply(pod("forker", "restartPolicy: Never", `command: [sh, -c, "for i in $(seq 100); do sleep 3600 & done"]`))
	k.eventually("kubectl get pod forker -o jsonpath={.status.containerStatuses[0].state}", "terminated")
	k.run("kubectl logs forker", "can't fork")
	k.run("kubectl delete pod forker")
}

// resize changes the limits of the pod limited, which must not restart.
func resize(k kube, cpu string, mebibytes int) {
	k.t.Helper()
	const id = "kubectl get pod limited -o jsonpath={.status.containerStatuses[0].containerID}"
	before := k.run(id)
	amounts := fmt.Sprintf(`{"cpu":"%s","memory":"%dMi"}`, cpu, mebibytes)
	k.run(fmt.Sprintf(`kubectl patch pod limited --subresource resize -p '{"spec":{"containers":[{"name":"main","resources":{"limits":%s,"requests":%[1]s}}]}}'`, amounts))
	k.eventually("kubectl get pod limited -o jsonpath={.status.containerStatuses[0].resources.limits}", amounts)
	k.equals(in("limited", "cat /sys/fs/cgroup/memory.max"), fmt.Sprint(mebibytes<<20))
	k.equals(id, before)
}

// restart kills a component, and waits until the cluster is whole again.
func restart(s login, component string) {
	s.t.Helper()
	field := fmt.Sprintf(`kelp status -o json | jq -er '.state as $state | .components[] | select(.name == %q) | `, component)
	pid := s.run(field + ".pid'")
	s.run("kill -KILL " + pid)
	s.eventually(field + `$state == "running" and .pid != ` + pid + "'")
}

// TestLimitsWithoutCgroups has the two kinds of cgroup v2 in which a node can have no subtree.
func TestLimitsWithoutCgroups(t *testing.T) {
	root := asRoot(t)
	s := newUser(root, "liz")
	const sees = "cd /sys/fs/cgroup; echo $(cat memory.max cgroup.controllers) $(stat -f -c %t /sys/fs/cgroup) $(ls | grep -c cgroup.procs)"
	s.run("systemd-run --user --scope -q -p MemoryMax=3G "+up+" 2>&1", "pods run without cgroups")
	s.loadImage()
	k := s.kube()
	k.apply(pod("limited", "", limited))
	step(s, k, "the cgroup has files for memory", func(s login, k kube) {
		defer s.run("kelp down")
		k.awaitReady("limited")
		k.equals(in("limited", sees), fmt.Sprint(64<<20, " cpuset cpu memory 63677270 1"))
		resize(k, "300m", 96)
	})
	step(s, k, "it has none", func(s login, k kube) {
		defer s.run("kelp down")
		root.run("rm -f /run/join; mkfifo -m 666 /run/join; setsid -f sh -c 'cat /run/join >/sys/fs/cgroup/cgroup.procs' >/dev/null 2>&1")
		s.run("exec 2>&1; echo $$ >/run/join; until grep -qx 0::/ /proc/$$/cgroup; do sleep 1; done; XDG_RUNTIME_DIR=~ exec "+up, "pods run without cgroups")
		k.awaitReady("limited")
		k.equals(in("limited", sees), fmt.Sprint(96<<20, " cpuset cpu memory 63677270 0"))
		checkOOM(k)
	})
}

// TestSingleID has cgroups for a user with no subordinate IDs.
func TestSingleID(t *testing.T) {
	root := asRoot(t)
	s := newUser(root, "sid")
	root.run("sed -i /^sid:/d /etc/subuid /etc/subgid")
	s.run(up + withPIDLimit)
	s.run("kelp status", "single", "the kernel enforces CPU, memory and PID limits")
	s.loadImage()
	k := s.kube()
	k.apply(pod("limited", "securityContext: {runAsUser: 1000, runAsGroup: 2000}", limited))
	k.awaitReady("limited")
	k.equals(in("limited", "id -u; id -g; cat /sys/fs/cgroup/cpu.max"), "1000\n2000\n20000 100000")
	// The pod's user owns the files of its cgroup, as it does all others.
	k.fails(in("limited", "echo max >/sys/fs/cgroup/memory.max"), "Read-only")
	resize(k, "300m", 96)
	checkOOM(k)
	checkPIDLimit(k)
	s.run("kelp delete --yes")
}

// TestJobsOwnCgroup has a node with no subtree, whose root is a cgroup that the
// user owns: only nsdelegate keeps the node from changing that.
func TestJobsOwnCgroup(t *testing.T) {
	root := asRoot(t)
	s := newUser(root, "joe")
	const job = "systemd-run --user --scope -q -p MemoryMax=3G "
	s.run("setsid -f " + job + up + " >/dev/null 2>&1")
	s.eventually("kelp shell -- true")
	const lift = `kelp shell -- unshare -m sh -c 'mount -t cgroup2 new /tmp && echo 4G >/tmp/memory.max'`
	s.fails(lift, "write error", "not permitted")

	const remount = "mount -t cgroup2 cgroup2 /sys/fs/cgroup -o remount,nosuid,nodev,noexec,memory_recursiveprot"
	root.run(remount)
	restore := sync.OnceFunc(func() { root.run(remount + ",nsdelegate") })
	defer restore()
	s.run(lift)
	s.equals(`cat /sys/fs/cgroup$(cut -d: -f3 /proc/$(pgrep -u $UID -x kelp-keeper)/cgroup)/memory.max`, fmt.Sprint(4<<30))
	s.run("kelp delete --yes")
	s.run(job+"kelp doctor", "could lift the limits", "nsdelegate")
	restore()
	s.run(job + "kelp doctor >report; grep -q cgroup report; ! grep nsdelegate report")
}

// TestSources tries where a subtree may and may not come from.
func TestSources(t *testing.T) {
	root := asRoot(t)
	s := newUser(root, "sam")
	const scope, delegated = "in a scope of your systemd", "systemd-run --user --scope -q -p Delegate=yes "
	s.run(delegated+"kelp doctor", "in the cgroup that kelp was started in")
	// The user owns this one too, but their systemd has not given it away.
	s.run("systemd-run --user --scope -q kelp doctor", scope)
	// It stays as it is while a shell is in it.
	s.run(delegated+`bash -c 'kelp doctor; cd /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup); echo "[$(cat cgroup.subtree_control)]" */'`, scope, "[] */")
	s.run("env -u XDG_RUNTIME_DIR kelp doctor", scope)
	s.run("mkdir -p no-bus; ln -sfn $XDG_RUNTIME_DIR/systemd no-bus/systemd; XDG_RUNTIME_DIR=~/no-bus kelp doctor", scope)
	root.run("systemd-run -q --wait --pipe -p User=sam kelp doctor", "pods run without cgroups", "may neither divide nor leave")
	root.run("systemd-run -q --wait --pipe -p User=sam -p Delegate=yes kelp doctor", "in the cgroup that kelp was started in")
	s.eventually(`left=$(systemctl --user list-units --all --no-legend 'kelp-*'); [ -z "$left" ]`)
}
