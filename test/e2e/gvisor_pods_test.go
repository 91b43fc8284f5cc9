//go:build e2e

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

const annotation = "dev.gvisor.spec.user-namespace"

// A gvisorPod runs in gVisor, from the YAML of the rest of its spec.
type gvisorPod struct{ name, annotation, spec string }

const idleContainer = "containers: [{name: main, image: registry.test/toolbox:1}]"

func (p gvisorPod) String() string {
	annotations := ""
	if p.annotation != "" {
		annotations = fmt.Sprintf("%s: %q", annotation, p.annotation)
	}
	return fmt.Sprintf("---\napiVersion: v1\nkind: Pod\nmetadata: {name: %s, labels: {run: %[1]s}, annotations: {%s}}\nspec:\n  runtimeClassName: gvisor\n  %s\n",
		p.name, annotations, strings.ReplaceAll(p.spec, "\n", "\n  "))
}

// sandboxRoot is the node's ID for root in a pod's gVisor kernel, by the host's
// view of that process's ID map.
func (s terminal) sandboxRoot(pod string) uint32 {
	s.t.Helper()
	uid := s.run(`kubectl get pod "$1" -o jsonpath={.metadata.uid}`, pod)
	for _, p := range s.processes() {
		if len(p.Args) == 0 || p.Args[0] != "runsc-sandbox" || !slices.ContainsFunc(p.Args, func(a string) bool { return strings.Contains(a, uid) }) {
			continue
		}
		if root := p.UIDMap[0]; root.Inside != 0 || root.Outside != p.UIDs[0] {
			s.t.Fatalf("the sandbox of %s does not run as its own root: %v", pod, p)
		} else if root.Outside == s.UID {
			return 0
		}
		return p.UIDs[0] - s.FirstSubID + 1
	}
	s.t.Fatalf("pod %s has no gVisor kernel among %v", pod, s.processes())
	return 0
}

func TestGVisorPod(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	s.prints("kelp version", "gvisor")
	s.run(`kubectl create configmap settings --from-literal colour=green
		kubectl create service clusterip site --tcp 80:8080 --dry-run=client -o yaml | kubectl set selector --local -f - run=web -o yaml | kubectl create -f -`)
	s.createPod("plain", "containers: [{name: main, image: registry.test/server:1}]")
	s.apply(gvisorPod{name: "web", spec: `securityContext: {seccompProfile: {type: RuntimeDefault}}
initContainers:
- {name: first, image: registry.test/toolbox:1, command: [sh, -c, "echo hello >/scratch/note"], volumeMounts: [{name: scratch, mountPath: /scratch}]}
containers:
- name: server
  image: registry.test/server:1
  volumeMounts: [{name: scratch, mountPath: /scratch}, {name: settings, mountPath: /settings}]
- name: side
  image: registry.test/debian:1
  # sort starts threads through glibc, which must get the right errno for clone3.
  command: [sh, -c, "seq 300000 | sort --parallel 2 -rn | sed -n 1p; unshare -U true 2>&1; trap 'exit 0' TERM; sleep 86400 & wait"]
  volumeMounts: [{name: scratch, mountPath: /scratch}]
volumes: [{name: scratch, emptyDir: {}}, {name: settings, configMap: {name: settings}}]`}.String())
	s.await("--for=condition=Ready pod/web pod/plain")

	s.step("has a kernel of its own", func(s terminal) {
		s.prints("kubectl exec web -c server -- dmesg", "Starting gVisor")
		if root := s.sandboxRoot("web"); root != 0 {
			s.t.Errorf("the sandbox's root is ID %d, want the node's root", root)
		}
	})
	s.step("logs and seccomp", func(s terminal) {
		s.eventually("kubectl logs web -c side", "300000", "Operation not permitted")
	})
	s.step("exec", func(s terminal) {
		s.equals("echo in | kubectl exec -i web -c server -- cat", "in")
		if r := s.try("kubectl exec web -c side -- sh -c 'exit 7'"); r.code != 7 {
			s.t.Errorf("%v\nwant exit code 7", r)
		}
	})
	s.step("volumes", func(s terminal) {
		s.equals("kubectl exec web -c server -- cat /settings/colour", "green")
		s.run("kubectl exec web -c side -- sh -c 'echo again >>/scratch/note'")
		s.equals("kubectl exec web -c server -- cat /scratch/note", "hello\nagain")
	})
	s.step("network and DNS", func(s terminal) {
		web := s.run("kubectl get pod web -o jsonpath={.status.podIP}")
		s.eventually("kubectl exec plain -- timeout 5 wget -qO- http://site", "web ")
		s.eventually("kubectl exec web -c server -- timeout 5 wget -qO- http://$(kubectl get pod plain -o jsonpath={.status.podIP}):8080", "plain "+web)
		s.eventually("kubectl exec web -c server -- timeout 5 wget -qO- http://site", "web ")
		s.prints("kubectl exec web -c side -- getent hosts registry.test", "registry.test")
		s.prints("kubectl exec web -c server -- timeout 60 wget -qO- http://"+reg.Plain+"/v2/_catalog", "toolbox")
	})
	s.step("what it cannot have", func(s terminal) {
		s.apply(gvisorPod{name: "host", spec: "hostNetwork: true\n" + idleContainer}.String() +
			gvisorPod{name: "tuned", spec: "securityContext: {sysctls: [{name: net.ipv4.tcp_syncookies, value: '1'}]}\n" + idleContainer}.String())
		s.awaitEvent("host", "cannot have hostNetwork")
		s.awaitEvent("tuned", "net.ipv4.tcp_syncookies", "takes no sysctls")
	})
	s.step("the annotation needs the switch", func(s terminal) {
		s.fails("kubectl apply -f - <<'EOF'\n"+gvisorPod{"asks", "true", idleContainer}.String()+"EOF", "gvisor.userNamespaceAnnotation.enabled")
		s.apply(gvisorPod{"almost", "True", idleContainer}.String())
		s.awaitEvent("almost", "NoUserNamespace", `unless its value is "true"`)
	})
}
