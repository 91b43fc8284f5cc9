//go:build e2e

package e2e

import (
	"fmt"
	"testing"
)

// newFirstHost starts a cluster that other hosts can join.
func newFirstHost(t *testing.T, spec clusterSpec) terminal {
	t.Helper()
	s := newUser(t, newHost(t), "ann", spec.user)
	s.reportOnFailure()
	spec.flags += " --advertise-address " + s.Host.IPv4.String()
	spec.up(s)
	return s
}

// invite gives a user of a new host a token in the file token. flags are those
// of kelp token create.
func (s terminal) invite(name string, spec clusterSpec, flags string) terminal {
	s.t.Helper()
	other := newUser(s.t, newHost(s.t), name, spec.user)
	other.reportOnFailure()
	other.write("token", s.run("kelp token create "+flags))
	spec.configure(other)
	return other
}

// join joins an invited user's host, as a node with the host's name.
func (s terminal) join(flags string) {
	s.t.Helper()
	s.run(joinCommand() + " --token-file token --config kelp.yaml " + flags)
}

func joinCommand() string { return fmt.Sprintf("kelp join --timeout %v", patience) }

// addWorker returns a user on a new host, whose node has the host's name.
func (s terminal) addWorker(name string, spec clusterSpec) terminal {
	s.t.Helper()
	other := s.invite(name, spec, "")
	other.join(spec.flags)
	return other
}

// startServerOn starts the test server on a node, in a pod that has a shell too.
func (s terminal) startServerOn(node, name string) {
	s.t.Helper()
	s.startPodSpec(name, fmt.Sprintf(`nodeName: %s
terminationGracePeriodSeconds: 1
containers:
- {name: shell, image: registry.test/toolbox:1}
- {name: server, image: registry.test/server:1}`, node))
}

// awaitReach waits until one pod of startServerOn gets an answer from another.
func (s terminal) awaitReach(from, to string) {
	s.t.Helper()
	s.eventually(fmt.Sprintf("kubectl exec %s -c shell -- timeout 5 wget -qO- $(kubectl get pod %s -o jsonpath={.status.podIP}):8080", from, to), to+" ")
}

func (s terminal) awaitNodeReady(node, status string) {
	s.t.Helper()
	s.eventually(fmt.Sprintf(`kubectl --request-timeout 10s get node %s -o jsonpath='{.status.conditions[?(@.type=="Ready")].status}'`, node), status)
}
