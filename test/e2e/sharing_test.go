//go:build e2e

package e2e

import (
	"fmt"
	"runtime"
	"strconv"
	"strings"
	"testing"

	"kelp/test/testhost"
)

// userProcesses is the limit of the test's own, under which alone a pod may fork in a loop.
const userProcesses = 1200

// forkLoop starts processes until it cannot, and keeps them. Its own bound is above the user's.
// The subshell ends when a fork fails, so the container's shell counts without forking.
const forkLoop = `(i=0; while [ $i -lt 1500 ]; do sleep 3600 & i=$((i+1)); done) 2>/dev/null; set -- /proc/[0-9]*; echo $#; exec sleep 3600`

// upWithFewProcesses starts a cluster under userProcesses, with more settings.
func (s terminal) upWithFewProcesses(config string) {
	s.t.Helper()
	clusterSpec{config: config}.configure(s)
	s.run(fmt.Sprintf("prlimit --nproc=%d %s --config kelp.yaml", userProcesses, upCommand))
}

// forks runs forkLoop in a pod with more fields, and checks how many processes it gets.
// The user and the node must then still be able to fork.
func (s terminal) forks(fields string, least, most int) {
	s.t.Helper()
	s.createPod("forks", fmt.Sprintf("{%s terminationGracePeriodSeconds: 0, containers: [{name: c, image: registry.test/toolbox:1, command: [sh, -c, %q]}]}", fields, forkLoop))
	count, _ := strconv.Atoi(s.eventually("kubectl logs forks | grep -x '[0-9]*'"))
	if strings.Contains(fields, "hostPID") {
		count = len(s.sleepers())
	}
	if count < least || count > most {
		s.t.Errorf("a pod with {%s} has %d processes, want %d to %d", fields, count, least, most)
	}
	const twenty = "for i in $(seq 20); do sleep 0.2 & done; wait; echo forked"
	s.prints(fmt.Sprintf("prlimit --nproc=%d sh -ec '%s'", userProcesses, twenty), "forked")
	s.prints("kelp shell -- sh -ec '"+twenty+"'", "forked")
	if !strings.Contains(fields, "hostPID") {
		s.prints("kubectl exec bystander -- sh -ec '"+twenty+"'", "forked")
	}
	s.run("kubectl delete pod forks")
	waitFor(s.t, func() error {
		if left := s.eventually("kelp shell -- sh -c 'ps -o args | grep -c -e \"sleep 360[0]\" -e \"runsc-sandbo[x]\" || true'"); left != "0" {
			return fmt.Errorf("%s of the pod's processes are left", left)
		}
		return nil
	})
}

func (s terminal) sleepers() (found []testhost.Process) {
	for _, p := range s.processes() {
		if strings.Join(p.Args, " ") == "sleep 3600" {
			found = append(found, p)
		}
	}
	return found
}

func TestPodsLeaveRoomForTheNode(t *testing.T) {
	t.Parallel()
	for name, user := range map[string]testhost.UserOptions{"subordinate IDs": {SubIDs: 4 * 65536}, "single ID": {SubIDs: testhost.NoSubIDs}} {
		t.Run(name, func(t *testing.T) {
			s := newUser(t, newHost(t), "ann", user)
			pidMax := s.run("cat /proc/sys/kernel/pid_max")
			s.reportOnFailure()
			s.upWithFewProcesses("")
			s.startPod("bystander", "registry.test/toolbox:1")
			s.prints("kelp status", fmt.Sprint("you may have ", userProcesses), "pods give way to the control plane")
			ownPIDMax := s.run("kelp status -o json | jq .kernel.ownPIDMax") == "true"

			s.step("pods and builds have a lower priority", func(s terminal) { s.checkPriority() })
			s.step("busy sessions share the weight of one", func(s terminal) { s.checkSessions() })
			s.step("a fork loop", func(s terminal) {
				// This one has no PID namespace, and so is held back as any pod is on an old kernel.
				s.forks("hostPID: true,", userProcesses/2, userProcesses*3/4)
				s.forks("runtimeClassName: gvisor,", userProcesses/6-5, userProcesses/6)
				if !ownPIDMax {
					s.prints("kelp status", "Linux 6.14")
					return
				}
				s.forks("securityContext: {runAsUser: 1000},", userProcesses/4-1, userProcesses/4)
			})
			s.step("podPidsLimit", func(s terminal) {
				s.equals("kelp status -o json | jq '[.components[].restarts] | add'", "0")
				s.run("kelp down")
				s.upWithFewProcesses("kubelet: {config: {podPidsLimit: 40}}\n")
				s.eventually("kubectl exec bystander -- true")
				s.forks("runtimeClassName: gvisor,", 35, 40)
				if !ownPIDMax {
					return
				}
				s.forks("", 39, 40)
				s.forks("shareProcessNamespace: true,", 39, 40)
				if user.SubIDs != testhost.NoSubIDs {
					s.forks("hostUsers: false,", 39, 40)
				}
				s.fails("kubectl exec bystander -- sh -c 'echo 1000 >/proc/sys/kernel/pid_max'", "Read-only")
			})
			s.equals("cat /proc/sys/kernel/pid_max", pidMax)
		})
	}
}

// checkPriority needs the pod bystander.
func (s terminal) checkPriority() {
	s.t.Helper()
	const niceOf = "cut -d')' -f2 %s | cut -d' ' -f18 | sort -u | xargs"
	own, err := strconv.Atoi(s.run("nice"))
	check(s.t, err)
	lower := strconv.Itoa(min(own+10, 19))
	s.equals("cd /proc/"+strconv.Itoa(s.component("control-plane").PID)+"; "+fmt.Sprintf(niceOf, "task/*/stat"), strconv.Itoa(own))

	// These are the container's first process, and the exec.
	s.equals(`kubectl exec bystander -- sh -c "`+fmt.Sprintf(niceOf, "/proc/1/stat /proc/self/stat")+`"`, lower)
	s.fails("kubectl exec bystander -- renice -n -1 -p 1", "denied")
	s.equals(`kubectl exec bystander -- awk '/priority/ { print $5 }' /proc/self/limits | xargs`, "0 0")
	if s.run("kelp status -o json | jq .kernel.timeSlices") == "true" {
		s.equals(`kubectl exec bystander -- awk '/^se.slice/ { print $3 }' /proc/1/sched /proc/self/sched | xargs`, "5000000 5000000")
	}

	s.startPodSpec("sandboxed", "runtimeClassName: gvisor\ncontainers: [{name: c, image: registry.test/toolbox:1}]")
	// The processes that run a sandbox's programs descend from it.
	s.equals(`box=$(pgrep -f ^runsc-sandbox); below=$(pgrep -P $box); files=$(printf '/proc/%s/task/*/stat ' $box $below $(pgrep -f ^runsc-gofer))
		`+fmt.Sprintf(niceOf, "$files"), lower)
	s.run("kubectl delete pod sandboxed")

	s.write("app/Dockerfile", fmt.Sprintf("FROM registry.test/toolbox:1\nRUN test $(%s) = %s && grep 'processes *%d *%[3]d' /proc/self/limits\n",
		fmt.Sprintf(niceOf, "/proc/self/stat"), lower, userProcesses/4*3))
	s.run("kelp build --tag localhost/app:1 app")
}

// checkSessions has more busy sessions than the node has cores, for a few seconds.
func (s terminal) checkSessions() {
	s.t.Helper()
	if s.run("kelp status -o json | jq .kernel.autogroup") != "true" {
		s.t.Log("this kernel does not weigh sessions")
		return
	}
	s.startPodSpec("busy", `terminationGracePeriodSeconds: 0
containers: [{name: c, image: registry.test/toolbox:1, securityContext: {runAsUser: 1000}}]`)
	// Each loop raises its own session once, and reports when it has been lowered again.
	const loop = `lowered() { read name word nice </proc/self/autogroup; [ $nice -gt 0 ]; }
		until lowered; do :; done
		until echo 0 >/proc/self/autogroup; do :; done 2>/dev/null
		until lowered; do :; done
		echo lowered; until [ -e /tmp/stop ]; do :; done`
	loops := runtime.NumCPU() + 1
	job := s.start(`kubectl exec busy -- sh -c 'for i in $(seq $0); do setsid sh -c "$1" & done; wait' "$1" "$2"`, strconv.Itoa(loops), loop)
	job.await(strings.Repeat("lowered\n", loops))
	s.prints("kubectl exec busy -- sh -c 'touch /tmp/stop; cat /proc/1/autogroup'", " nice 0")
	s.prints(fmt.Sprintf("cat /proc/%d/autogroup", s.component("control-plane").PID), " nice 0")
	s.run("kubectl delete pod busy")
}
