//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
)

// patientWorker exits with 0 on its stop signal, and does its work once ~/out/go exists.
const patientWorker = `{name: main, image: "registry.test/toolbox:1", volumeMounts: [{name: out, mountPath: /out}, {name: own, mountPath: /own}],
  command: [sh, -c, "trap 'exit 0' TERM; echo run >>/own/runs; touch /out/%[1]s.began; until [ -e /out/go ]; do sleep 0.1; done; cp /own/runs /out/%[1]s.done"]}`

const outVolumes = "volumes: [{name: out, hostPath: {path: /out}}, {name: own, emptyDir: {}}]"

func workerJob(name, jobFields, podFields string) string {
	return fmt.Sprintf("{apiVersion: batch/v1, kind: Job, metadata: {name: %s}, spec: {%s template: {spec: {%s, %s}}}}", name, jobFields, fmt.Sprintf(podFields, fmt.Sprintf(patientWorker, name)), outVolumes)
}

// politePod needs DNS, a Service on the other node and the API in its hook, unless
// ~/out/alone exists. Its main container then runs until ~/out/enough exists.
const politePod = `nodeName: kelp-2
terminationGracePeriodSeconds: 600
initContainers:
- &sidecar
  name: first
  image: registry.test/toolbox:1
  restartPolicy: Always
  env: [{name: NAME, value: first}]
  command: [sh, -c, "trap 'echo $NAME >>/out/order; exit 0' TERM; while :; do sleep 0.1; done"]
  volumeMounts: [{name: out, mountPath: /out}]
- <<: *sidecar
  name: second
  env: [{name: NAME, value: second}]
containers:
- name: main
  image: registry.test/server:1
  command: [sh, -c, "trap 'echo signal >>/out/order; until [ -e /out/enough ]; do sleep 0.1; done; echo main >>/out/order; exit 0' TERM; while :; do sleep 0.1; done"]
  volumeMounts: [{name: out, mountPath: /out}]
  lifecycle: {preStop: {exec: {command: [sh, -ec, "if [ ! -e /out/alone ]; then wget -qO /dev/null web:8080; server get https://kubernetes.default/livez | grep ^[24]0; fi; echo hook >>/out/order"]}}}
` + outVolumes

// webPod has a hook of each other kind, and stays until ~/out/enough exists.
const webPod = `nodeName: kelp
terminationGracePeriodSeconds: 600
containers:
- name: web
  image: registry.test/toolbox:1
  command: [sh, -c, "mkdir /tmp/cgi-bin; cd /tmp; touch index.html; printf '#!/bin/sh\ntouch /out/called; echo; echo' >cgi-bin/bye; chmod +x cgi-bin/bye; httpd -p 8080; trap 'until [ -e /out/enough ]; do sleep 0.1; done; exit 0' TERM; while :; do sleep 0.1; done"]
  ports: [{name: http, containerPort: 8080}]
  volumeMounts: [{name: out, mountPath: /out}]
  lifecycle: {preStop: {httpGet: {port: http, path: /cgi-bin/bye}}}
- name: failing
  image: registry.test/toolbox:1
  lifecycle: {preStop: {exec: {command: [sh, -c, "exit 3"]}}}
- name: stubborn
  image: registry.test/toolbox:1
  lifecycle: {preStop: {sleep: {seconds: 1}}}
` + outVolumes

func TestDownIsAGracefulShutdown(t *testing.T) {
	t.Parallel()
	s := newCluster(t, clusterSpec{flags: "--nodes 2 --mount ~/out:/out", prepare: func(s terminal) { s.run("mkdir out") }})
	const ignoreDisruptions = "backoffLimit: 0, podFailurePolicy: {rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}]},"
	s.apply(strings.Join([]string{
		workerJob("never", "", "nodeName: kelp-2, restartPolicy: Never, containers: [%s]"),
		workerJob("on-failure", "backoffLimit: 1,", "restartPolicy: OnFailure, containers: [%s]"),
		workerJob("init", "", `restartPolicy: Never, initContainers: [%s], containers: [{name: after, image: "registry.test/toolbox:1", command: ["true"]}]`),
		workerJob("ignoring", ignoreDisruptions, "restartPolicy: Never, containers: [%s]"),
		workerJob("once", "backoffLimit: 0,", "restartPolicy: Never, containers: [%s]"),
	}, "\n---\n"))
	s.createPod("bare", "restartPolicy: OnFailure\ncontainers: ["+fmt.Sprintf(patientWorker, "bare")+"]\n"+outVolumes)
	s.createPod("web", webPod)
	s.createPod("polite", politePod)
	s.createPod("deaf", `terminationGracePeriodSeconds: 1
containers: [{name: c, image: "registry.test/toolbox:1", command: [sleep, "86400"]}]`)
	s.run("kubectl expose pod web --port 8080")
	const running = "--for=condition=Ready pod/web pod/polite pod/deaf"
	s.await(running)
	s.eventually("kubectl exec polite -c main -- timeout 5 wget -qO- web:8080")
	s.eventually("ls out/{never,on-failure,init,ignoring,once,bare}.began")

	s.step("hooks, order and grace", func(s terminal) {
		down := s.start("exec kelp down")
		down.await("Waiting up to 600s for pod default/polite")
		s.eventually("cat out/order", "signal")
		check(s.t, down.SignalGroup(syscall.SIGINT))
		down.await("another Ctrl-C")
		s.run("touch out/enough")
		if down.wait() != 0 || !strings.Contains(down.output(), "the preStop hook of container failing in pod default/web failed: exit code 3") {
			s.t.Fatal(down.output())
		}
		s.equals("xargs <out/order", "hook signal main second first")
		s.run("test -e out/called")
	})

	s.step("no attempt passes for a success", func(s terminal) {
		s.run("rm out/enough out/order; touch out/go; " + upCommand)
		s.await("--for=condition=Complete job/never job/on-failure job/init job/ignoring")
		s.await("--for=condition=Failed job/once")
		s.await("--for=jsonpath={.status.phase}=Succeeded pod/bare")
		s.equals("cd out; echo *.done", "bare.done ignoring.done init.done never.done on-failure.done")
		s.equals("xargs <out/bare.done", "run run") // In the same emptyDir.
		s.equals(`kubectl get pods -l job-name=once -o jsonpath='{..status.reason} {..conditions[?(@.type=="DisruptionTarget")].reason}'`, "Terminated TerminationByKubelet")
		s.await(running)
		s.equals("kubectl get pod polite -o jsonpath={.status.containerStatuses[0].lastState.terminated.exitCode}", "0")
	})

	s.step("a stop is cut short", func(s terminal) {
		s.run("rm out/go")
		s.apply(workerJob("late", "backoffLimit: 0,", "restartPolicy: Never, containers: [%s]"))
		s.eventually("ls out/late.began")
		s.run("kelp down --now; test ! -e out/order")

		up := s.start("exec " + upCommand + " --foreground")
		up.await("is up")
		s.await("--for=condition=Failed job/late")
		s.await(running)
		s.apply(workerJob("later", "backoffLimit: 0,", "restartPolicy: Never, containers: [%s]"))
		s.eventually("ls out/later.began")
		check(s.t, up.SignalGroup(syscall.SIGINT))
		up.await("for pod default/web")
		check(s.t, up.SignalGroup(syscall.SIGINT))
		if up.wait() != 0 {
			s.t.Fatal(up.output())
		}
		s.awaitNoProcess()
		s.run(upCommand)
		s.await("--for=condition=Failed job/later")
	})

	s.step("the host shuts down", func(s terminal) {
		s.await(running)
		s.apply(workerJob("last", "backoffLimit: 0,", "restartPolicy: Never, containers: [%s]"))
		s.eventually("ls out/last.began")
		s.run("touch out/enough out/alone")
		// As systemd ends a login: every process at once, the newest first here.
		for _, p := range slices.Backward(s.processes()) {
			if err := s.Host.Signal(p.PID, syscall.SIGTERM); !errors.Is(err, os.ErrProcessDone) {
				check(s.t, err)
			}
		}
		s.awaitNoProcess()
		s.run(upCommand)
		s.await("--for=condition=Failed job/last")
	})

	s.step("a worker stops its pods with no control plane", func(s terminal) {
		s.await(running)
		s.run("rm -f out/order")
		check(s.t, s.Host.Signal(s.component("init").PID, syscall.SIGKILL))
		s.run("kelp down")
		s.equals("xargs <out/order", "hook signal main second first")
	})
}
