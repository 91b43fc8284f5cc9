//go:build e2e

package e2e

import (
	"strings"
	"testing"
)

func TestStepsOfHardening(t *testing.T) {
	t.Parallel()
	// The page's own kelp up is the first.
	s := newUser(t, newHost(t), "ann", ordinary)
	s.reportOnFailure()
	clusterSpec{}.configure(s)
	if out := s.follow("docs/hardening.md", "# Hardening a cluster"); !containsAll(out, []string{`"kind":"Event"`, `"verb":"create"`, `"resource":"networkpolicies"`}) {
		t.Errorf("the audit log lacks the policy:\n%s", out)
	} else if strings.Contains(out, "requestObject") {
		t.Errorf("the audit log has a request's body:\n%s", out)
	}

	const pod = `{apiVersion: v1, kind: Pod, metadata: {name: app, namespace: apps}, spec: {hostUsers: true,
  securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}},
  containers: [{name: c, image: registry.test/toolbox:1, securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}}]}}`
	s.write("app.yaml", pod)
	s.eventually("kubectl create --dry-run=server -f app.yaml -o jsonpath='{.spec.runtimeClassName} {.spec.hostUsers}'", "gvisor false")
	s.fails("kubectl -n apps run root --image registry.test/toolbox:1", `violates PodSecurity "restricted`)
	s.apply(pod)
	s.startPod("outside", "registry.test/server:1")
	s.await("-n apps --for=condition=Ready pod/app")

	s.prints("kubectl -n apps exec app -- dmesg", "Starting gVisor")
	s.prints("kelp status", "1 used")
	s.prints("kubectl -n apps exec app -- nslookup kubernetes.default.svc.cluster.local", "10.96.0.1")
	outside := s.run("kubectl get pod outside -o jsonpath={.status.podIP}")
	s.eventually("kubectl exec outside -- wget -qO- http://"+outside+":8080", "outside")
	s.fails("kubectl -n apps exec app -- nc -w 2 "+outside+" 7008", "timed out")
}
