//go:build e2e

package e2e

import (
	_ "embed"
	"testing"

	"kelp/test/images"
)

//go:embed testdata/storm/main.go
var stormSource string

func TestSingleIDCallsSurviveSignals(t *testing.T) {
	t.Parallel()
	s := singleID.join(t)
	image := images.Debian
	image.Name = "storm:1"
	image.Layers = append([]images.Layer{{Programs: map[string]string{"/opt/storm": stormSource}}}, image.Layers...)
	check(t, reg.Push(t.Context(), image))
	s.startPodSpec("box", `containers:
- {name: root, image: registry.test/storm:1, command: [sleep, "86401"]}
- {name: user, image: registry.test/storm:1, command: [sleep, "86401"], securityContext: {runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}}
terminationGracePeriodSeconds: 1`)
	const root, user = "kubectl exec box -c root -- ", "kubectl exec box -c user -- "
	s.equals(user+"/opt/storm calls", "all right")
	s.equals(root+"/opt/storm calls /bin/grep -E '^(Uid|SigBlk)' /proc/self/status | xargs", "Uid: 33 33 33 33 SigBlk: 0000000000000000")

	s.step("a debugger gets the process", func(s terminal) {
		s.equals(root+"/opt/storm debug", "all right")
		s.equals(user+"/opt/storm debug", "all right")
	})
	s.step("a traced process stops and goes on", func(s terminal) {
		s.equals(root+`sh -c '(sleep 1; echo -n "goes on ") & kill -STOP $!; sleep 3; echo -n "stops "; kill -CONT $!; wait $!; echo $?'`, "stops goes on 0")
	})
	s.step("a fault ends a container", func(s terminal) {
		s.createPod("crash", "restartPolicy: Never\ncontainers: [{name: c, image: registry.test/storm:1, command: [/opt/storm, crash]}]")
		s.eventually("kubectl get pod crash -o jsonpath={..terminated.exitCode}", "139")
	})
	s.step("the tracer leaves when it has nothing to do", func(s terminal) {
		const tracers = `pgrep -c -P $(ps -o ppid= -p $(pgrep -nxf 'sleep 86401')) -f internal-trace || true`
		s.run(root + "sh -c 'echo $$ >/tmp/pid; while sleep 1; do :; done' >/dev/null 2>&1 &")
		s.eventually(root + "cat /tmp/pid")
		s.equals(tracers, "1")
		s.run(root + "sh -c 'kill $(cat /tmp/pid)'")
		s.eventually(tracers, "0")
	})
}
