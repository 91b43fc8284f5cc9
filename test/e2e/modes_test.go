//go:build e2e

package e2e

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"kelp/test/images"
	"kelp/test/testhost"
)

// A mode is a way to isolate a pod: what that adds to its annotations and spec.
type mode struct{ name, annotations, spec string }

var (
	noIsolation = mode{name: "ordinary"}
	modes       = []mode{
		{"users", "", "hostUsers: false,"},
		{"gvisor", "", "runtimeClassName: gvisor,"},
		{"annotated", annotation + `: "true"`, "runtimeClassName: gvisor,"},
		{"gvisor-users", "", "runtimeClassName: gvisor, hostUsers: false,"},
	}
)

// inEach repeats a manifest or a script, with each mode's $MODE, $ANNOTATIONS and $ISOLATION.
func inEach(all []mode, text string) string {
	var out strings.Builder
	for _, m := range all {
		out.WriteString(strings.NewReplacer("$MODE", m.name, "$ANNOTATIONS", m.annotations, "$ISOLATION", m.spec).Replace(text) + "\n")
	}
	return out.String()
}

// A question is a script, and what an ordinary pod answers.
type question struct{ name, script, want string }

// between are the questions about a folder that two containers mount.
func between(dir string) []question {
	return []question{
		{"locks in " + dir, "probe locks " + dir, "flock held, fcntl held"},
		{"a socket in " + dir, "probe socket " + dir, "999"},
		{"a watch of " + dir, "probe watch " + dir, "event"},
		{"shared memory in " + dir, "probe memory " + dir, "written"},
	}
}

// ask puts the questions to a container of each mode's pod, all in one shell.
func (s terminal) ask(all []mode, pod, container string, questions []question) {
	s.t.Helper()
	var script strings.Builder
	for _, q := range questions {
		fmt.Fprintf(&script, "echo $( (%s) 2>&1 )\n", q.script)
	}
	for _, m := range all {
		answers := strings.Split(s.run(`kubectl exec "$1" -c "$2" -- sh -c "$3"`, pod+"-"+m.name, container, script.String()+"echo end"), "\n")
		for i, q := range questions {
			if answers[i] != q.want {
				s.t.Errorf("%s, %s: got %q, want %q", m.name, q.name, answers[i], q.want)
			}
		}
	}
}

const firstProbes = `---
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: $MODE}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 10Mi}}}}
---
{apiVersion: v1, kind: Pod, metadata: {name: first-$MODE, labels: {run: first}, annotations: {$ANNOTATIONS}}, spec: {$ISOLATION
  securityContext: {runAsUser: 999, runAsGroup: 999, fsGroup: 2000, fsGroupChangePolicy: OnRootMismatch},
  volumes: [{name: claim, persistentVolumeClaim: {claimName: $MODE}}, {name: disk, emptyDir: {}}, {name: parts, emptyDir: {}},
    {name: memory, emptyDir: {medium: Memory, sizeLimit: 8Mi}}, {name: settings, configMap: {name: settings, defaultMode: 0400}}],
  initContainers: [{name: init, image: registry.test/probe:1, command: [sh, -ec, "umask 077; mkdir /claim/db; echo kept >/claim/db/row; echo early >/disk/note"],
    volumeMounts: &mounts [{name: claim, mountPath: /claim}, {name: disk, mountPath: /disk}, {name: memory, mountPath: /memory},
      {name: parts, mountPath: /var/run/part, subPath: a/b}, {name: settings, mountPath: /settings}, {name: settings, mountPath: /var/run/part/key, subPath: key}]}],
  containers: [
    {name: partner, image: registry.test/probe:1, command: [probe, partner, /claim, /disk, /memory, /run/part, /dev/shm], volumeMounts: *mounts},
    {name: main, image: registry.test/probe:1, command: [probe, settings, /settings], volumeMounts: *mounts, securityContext: {readOnlyRootFilesystem: true}}]}}`

const writers = `---
{apiVersion: v1, kind: Pod, metadata: {name: writer-$MODE, labels: {run: first}, annotations: {$ANNOTATIONS}}, spec: {$ISOLATION
  restartPolicy: Never, securityContext: {runAsUser: 999}, volumes: [{name: claim, persistentVolumeClaim: {claimName: $MODE}}],
  containers: [{name: c, image: registry.test/probe:1, command: [sh, -c, "cat /claim/db/row >/claim/late; rm /claim/old"], volumeMounts: [{name: claim, mountPath: /claim}]}]}}`

// secondProbes have a container that passes its memory limit, and one that stays.
const secondProbes = `---
{apiVersion: v1, kind: Pod, metadata: {name: second-$MODE, labels: {run: second}, annotations: {$ANNOTATIONS}}, spec: {$ISOLATION
  restartPolicy: Never, securityContext: {runAsUser: 999, fsGroup: 2000, fsGroupChangePolicy: OnRootMismatch},
  volumes: [{name: claim, persistentVolumeClaim: {claimName: $MODE}}, {name: shm, emptyDir: {medium: Memory, sizeLimit: 4Mi}}],
  containers: [
    {name: hog, image: registry.test/probe:1, command: [sh, -c, "echo shared >/dev/shm/note; exec probe hog"], resources: {limits: {memory: 50Mi}},
      volumeMounts: [{name: claim, mountPath: /claim}, {name: shm, mountPath: /dev/shm}]},
    {name: main, image: registry.test/probe:1, volumeMounts: [{name: claim, mountPath: /claim, readOnly: true}, {name: shm, mountPath: /dev/shm}]}]}}`

const thirdProbes = `---
{apiVersion: v1, kind: Pod, metadata: {name: third-$MODE, labels: {run: third}, annotations: {$ANNOTATIONS}}, spec: {$ISOLATION
  restartPolicy: Never, shareProcessNamespace: true, securityContext: {fsGroup: 3000, fsGroupChangePolicy: Always},
  volumes: [{name: claim, persistentVolumeClaim: {claimName: $MODE}}],
  containers: [
    {name: main, image: registry.test/probe:1, resources: {limits: {ephemeral-storage: 20Mi}}, volumeMounts: [{name: claim, mountPath: /claim}],
      command: [sh, -c, "trap exit TERM; cp /bin/probe /setuid; chmod 4755 /setuid; /bin/busybox su -s /bin/sh www-data -c '/setuid euid' >/euid; sleep 86400 & wait"]}]}}`

// The ordinary pod is asked too, so that each wanted answer is shown to be its.
func TestIsolatedPodsBehaveAsOrdinaryOnes(t *testing.T) {
	t.Parallel()
	check(t, reg.Push(t.Context(), images.Probe))
	s := newCluster(t, clusterSpec{
		user:   testhost.UserOptions{SubIDs: 8 * 65536},
		config: "gvisor:\n  userNamespaceAnnotation: {enabled: true}\n",
	})
	all := append([]mode{noIsolation}, modes...)
	// A step that fails leaves what the next one needs.
	step := func(name string, f func(s terminal)) { t.Run(name, func(t *testing.T) { f(s.in(t)) }) }
	s.run("kubectl create configmap settings --from-literal key=old")
	s.apply(inEach(all, firstProbes))
	s.await("--for=condition=Ready pod -l run=first")
	for _, m := range all {
		s.eventually("kubectl logs first-"+m.name+" --all-containers | xargs", "ready ready")
	}

	step("files", func(s terminal) {
		questions := []question{
			{"owners and modes", "stat -Lc '%u:%g %a' /claim /claim/db /claim/db/row /disk /run/part /settings/key", "0:2000 2777 999:2000 2700 999:2000 600 0:2000 2777 0:2000 2777 0:2000 440"},
			{"an init container's file", "cat /disk/note", "early"},
			{"a file mounted in a subPath", "cat /run/part/key", "old"},
			{"a read-only root", "touch /tmp/file", "touch: /tmp/file: Read-only file system"},
			{"a read-only ConfigMap", "touch /settings/file", "touch: /settings/file: Read-only file system"},
			{"a volume's size limit", "dd if=/dev/zero of=/memory/big bs=1M count=9 2>&1 | grep -o 'No space'; rm /memory/big", "No space"},
			{"the size of /dev/shm", "df -k /dev/shm | awk 'END {print $2}'", "65536"},
			{"a named pipe", "mkfifo /disk/pipe; echo through >/disk/pipe & cat /disk/pipe", "through"},
			{"its own processes", "cat /proc/1/cmdline | xargs -0; ps | grep -c 'probe [p]artner'", "probe settings /settings 0"},
		}
		for _, dir := range []string{"/claim", "/disk", "/memory", "/run/part", "/dev/shm"} {
			questions = append(questions, between(dir)...)
		}
		s.ask(all, "first", "main", questions)
	})
	step("a watch of a ConfigMap", func(s terminal) {
		s.run(`kubectl patch configmap settings -p '{"data": {"key": "new"}}'`)
		for _, m := range all {
			// An annotation makes the kubelet look at the pod's volumes at once.
			s.eventually(inEach([]mode{m}, "kubectl annotate --overwrite pod first-$MODE looked=$RANDOM; kubectl logs first-$MODE -c main"), "updated to new")
		}
		s.equals("kubectl get pods -o jsonpath={..restartCount} | xargs -n1 | sort -u", "0")
	})
	step("CPU and memory figures", func(s terminal) {
		waitFor(s.t, func() error {
			figures := s.run(`kubectl get --raw /api/v1/nodes/$(kubectl get nodes -o jsonpath={..metadata.name})/proxy/metrics/resource`)
			for _, m := range all {
				// The partner has filled 64 MiB, and has been idle since.
				for metric, bounds := range map[string][2]float64{"cpu_usage_seconds_total": {0.001, 10}, "memory_working_set_bytes": {64 << 20, 96 << 20}} {
					_, rest, _ := strings.Cut(figures, fmt.Sprintf(`container_%s{container="partner",namespace="default",pod="first-%s"} `, metric, m.name))
					text, _, _ := strings.Cut(rest, " ")
					if got, _ := strconv.ParseFloat(text, 64); got < bounds[0] || got > bounds[1] {
						return fmt.Errorf("%s: %s is %q, want it within %v", m.name, metric, text, bounds)
					}
				}
			}
			return nil
		})
	})
	step("an ephemeral container sees its target", func(s terminal) {
		s.run(inEach(all, "kubectl debug first-$MODE --profile baseline --image registry.test/probe:1 --target main -c debug -- cat /proc/1/root/disk/note"))
		for _, m := range all {
			s.eventually("kubectl logs first-"+m.name+" -c debug", "early")
		}
	})

	step("another pod writes to the claim", func(s terminal) {
		s.ask(all, "first", "main", []question{{"a file that is not there yet", "touch /claim/old; ls /claim | grep -c late; ls /claim/late", "0 ls: /claim/late: No such file or directory"}})
		s.apply(inEach(all, writers))
		for _, m := range all {
			s.eventually("kubectl exec first-"+m.name+" -c main -- sh -c 'cat /claim/late; stat -c %u:%g /claim/late; ls /claim | grep -e late -e old; echo end' | xargs", "kept 999:2000 late end")
		}
	})

	s.run("kubectl delete pod -l run=first")
	s.apply(inEach(all, secondProbes))
	step("the next pod of a claim, and a memory limit", func(s terminal) {
		for _, m := range all {
			s.eventually("kubectl get pod second-"+m.name+" -o jsonpath={.status.containerStatuses[*].state}", "OOMKilled", "running")
		}
		s.ask(all, "second", "main", []question{
			{"OnRootMismatch", "stat -c '%u:%g %a' /claim/db /claim/db/row; cat /claim/db/row", "999:2000 2700 999:2000 600 kept"},
			{"a read-only mount beside a writable one", "touch /claim/file", "touch: /claim/file: Read-only file system"},
			{"a volume at /dev/shm", "cat /dev/shm/note; df -k /dev/shm | awk 'END {print $2}'", "shared 4096"},
		})
	})

	s.run("kubectl delete pod -l run=second")
	s.apply(inEach(all, thirdProbes))
	s.await("--for=condition=Ready pod -l run=third")
	step("another fsGroup, and a storage limit", func(s terminal) {
		s.ask(all, "third", "main", []question{
			{"Always", "stat -c '%u:%g %a' /claim/db /claim/db/row", "999:3000 2770 999:3000 660"},
			{"a shared PID namespace", "cat /proc/1/cmdline | xargs -0", "/pause"},
			{"a set-user-ID program", "until [ -s /euid ]; do sleep 0.1; done; cat /euid", "0"},
			{"/tmp", "stat -c %a /tmp; dd if=/dev/urandom of=/tmp/big bs=1M count=30 2>/dev/null", "1777"},
		})
		s.await("--for=jsonpath={.status.reason}=Evicted pod -l run=third")
	})

	step("no record of a holder is left", func(s terminal) {
		s.eventually("kelp shell -- find /run/containerd/runsc -name '*holder*' | wc -l | grep -x 0")
	})
	step("locks that gVisor cannot share give a warning", func(s terminal) {
		const writer = "{name: %s, image: registry.test/probe:1, volumeMounts: [{name: v, mountPath: /v}]}"
		const volume = "\nvolumes: [{name: v, hostPath: {path: /data/both, type: DirectoryOrCreate}}]"
		s.apply(gvisorPod{name: "twice", spec: fmt.Sprintf("containers: ["+writer+", "+writer+"]", "a", "b") + volume}.String())
		s.awaitEvent("twice", "Several mounts of this gVisor pod can write to the hostPath /data/both")
		s.createPod("beside", fmt.Sprintf("containers: ["+writer+"]", "a")+volume)
		s.awaitEvent("beside", "Two pods can write to the hostPath /data/both")
		s.awaitEvent("twice", "Two pods can write")
		s.equals("export LC_ALL=C; kubectl get events --field-selector reason=LocksNotShared -o jsonpath='{..involvedObject.name}' | xargs -n1 | sort -u | xargs",
			"beside first-annotated first-gvisor first-gvisor-users twice writer-annotated writer-gvisor writer-gvisor-users")
	})
}
