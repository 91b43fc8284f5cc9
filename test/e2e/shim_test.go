//go:build e2e

package e2e

import (
	"fmt"
	"syscall"
	"testing"
)

func TestAPodsShimKeepsWhatContainerdMisses(t *testing.T) {
	t.Parallel()
	s := newCluster(t, clusterSpec{})
	// Each container goes on at a signal, and has a mark as its last argument.
	container := func(name, then, more string) string {
		return fmt.Sprintf(`- {name: %s, image: registry.test/toolbox:1, command: [sh, -c, "trap '%s' USR1; touch /ready; while sleep 0.1; do :; done", mark-%[1]s]%[3]s}`+"\n", name, then, more)
	}
	s.startPodSpec("pod", "restartPolicy: Never\ncontainers:\n"+
		container("ends", "echo last words; echo to stderr >&2; exit 7", "")+
		container("terminal", "echo last words; exit 8", ", tty: true, stdin: true")+
		container("floods", "seq 100000", ""))
	s.startPod("bystander", "registry.test/toolbox:1")
	first := map[string]int{}
	for _, name := range []string{"ends", "terminal", "floods"} {
		s.eventually("kubectl exec pod -c " + name + " -- ls /ready")
		// The shell's children have its arguments too, until they start their program.
		waitFor(t, func() error {
			found := s.withArgument("mark-" + name)
			if len(found) != 1 {
				return fmt.Errorf("container %s has the processes %v", name, found)
			}
			first[name], first["shim"] = found[0].PID, found[0].Parent
			return nil
		})
	}
	exitCodes := `kubectl get pod pod -o jsonpath='{range .status.containerStatuses[*]}{.name}={.state.terminated.exitCode} {end}'`

	s.step("exit codes and output", func(s terminal) {
		old := s.component("containerd").PID
		s.suspend("containerd")
		for _, name := range []string{"ends", "terminal", "floods"} {
			check(s.t, s.Host.Signal(first[name], syscall.SIGUSR1))
		}
		s.awaitWithArgument("mark-ends", 0)
		s.awaitWithArgument("mark-terminal", 0)
		check(s.t, s.Host.Signal(old, syscall.SIGKILL))
		s.eventually(exitCodes, "ends=7 floods= terminal=8")
		s.eventually("kubectl logs pod -c ends", "last words", "to stderr")
		s.eventually("kubectl logs pod -c terminal", "last words")
		s.eventually(`kubectl logs pod -c floods | cmp - <(seq 100000) && echo whole`, "whole")
	})

	s.step("commands leave nothing in the shim", func(s terminal) {
		descriptors := fmt.Sprintf("ls /proc/%d/fd | wc -l", first["shim"])
		before := s.run(descriptors)
		s.equals("seq 50000 | kubectl exec -i pod -c floods -- wc -l", "50000")
		s.fails("kubectl exec pod -c floods -- no-such-program", "executable file not found")
		s.prints("script -qec 'kubectl exec -it pod -c floods -- tty' /dev/null", "/dev/pts/")
		s.eventually(fmt.Sprintf(`[ "$(%s)" -le %s ]`, descriptors, before))
	})

	s.step("a shim's death takes only its pod", func(s terminal) {
		check(s.t, s.Host.Signal(first["shim"], syscall.SIGKILL))
		s.awaitWithArgument("mark-floods", 0)
		s.eventually(exitCodes, "ends=7 floods=137 terminal=8")
		s.run("kubectl exec bystander -- true")
		s.equals("kubectl get pod bystander -o jsonpath={.status.containerStatuses[0].restartCount}", "0")
	})
}
