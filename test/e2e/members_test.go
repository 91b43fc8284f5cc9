//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
)

// nodeFile is the path, from the user's home, of a file in a node's folder.
func nodeFile(node, file string) string {
	return fmt.Sprintf("%s/clusters/%s/nodes/%[2]s/%s", stateDir, node, file)
}

// TestMembersLoseTouch follows a worker and its cluster through what can come between them.
func TestMembersLoseTouch(t *testing.T) {
	t.Parallel()
	ann := newFirstHost(t, clusterSpec{})
	bob := ann.invite("bob", clusterSpec{}, "")
	bobs := bob.Host.Name
	joined := func(ann terminal) {
		ann.t.Helper()
		ann.awaitNodeReady(bobs, "True")
		bob.in(ann.t).eventually("kelp status -o json | jq .healthy", "true")
	}

	ann.step("a join that is killed once it has enrolled", func(ann terminal) {
		bob := bob.in(ann.t)
		// With no signer, the join waits for its certificate after the Node is made.
		ann.apply(`{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicy, metadata: {name: unsigned}, spec: {
			matchConstraints: {resourceRules: [
				{apiGroups: [certificates.k8s.io], apiVersions: [v1], operations: [UPDATE], resources: [certificatesigningrequests/status]},
				{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [configmaps], resourceNames: [probe]}]},
			validations: [{expression: "false"}]}}`)
		ann.apply(`{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicyBinding, metadata: {name: unsigned},
			spec: {policyName: unsigned, validationActions: [Deny]}}`)
		ann.eventually("! kubectl create configmap probe --dry-run=server 2>&1", "ValidatingAdmissionPolicy 'unsigned'")

		join := bob.start("exec " + joinCommand() + " --token-file token --config kelp.yaml")
		ann.eventually("kubectl get node " + bobs)
		for _, p := range bob.processes() {
			check(ann.t, bob.Host.Signal(p.PID, syscall.SIGKILL))
		}
		join.wait()
		bob.equals("kelp list -o json | jq length", "0")
		bob.prints("kelp delete --yes 2>&1", "the Node "+bobs+", which is now out of its cluster")
		ann.fails("kubectl get node "+bobs, "NotFound")
		bob.equals("ls "+stateDir+"/clusters", "")
		ann.run("kubectl delete validatingadmissionpolicybinding unsigned")
	})
	bob.join("")

	ann.step("the worker's list of nodes and its key are lost", func(ann terminal) {
		bob := bob.in(ann.t)
		peers, key := nodeFile(bobs, "peers.json"), nodeFile(bobs, "member.key")
		bob.run("kelp down; : >" + peers + "; " + upCommand)
		bob.equals("jq length "+peers, "2")
		bob.run("kelp down; truncate -s 10 " + peers + " " + nodeFile(bobs, ".spare-peers.json"))
		bob.fails(upCommand, peers, "kelp join with a new token")

		bob.run("truncate -s 10 " + key)
		bob.fails(joinCommand()+" --token-file token", key+" is damaged", "restore the file", "kubectl delete node "+bobs)
		bob.run("rm " + key)
		bob.fails(joinCommand()+" --token-file token", "kubectl delete node "+bobs)
		bob.run("test ! -e " + key)
		ann.run("kubectl delete node " + bobs)
		bob.prints(joinCommand()+" --token-file token 2>&1", key+" was missing")
		joined(ann)
	})
	ann.step("the first node is restored while the worker runs", func(ann terminal) {
		bob := bob.in(ann.t)
		ann.run("kelp snapshot save first.kelp; kelp delete --yes")
		ann.run(fmt.Sprintf("kelp snapshot restore first.kelp --timeout %v --advertise-address %s --skip-node %s", patience, ann.Host.IPv4, bobs))
		bob.write("token", ann.run("kelp token create"))
		bob.prints(joinCommand()+" --token-file token 2>&1", "restarted to join again")
		joined(ann)
		bob.prints(joinCommand()+" --token-file token 2>&1", "already running")
	})
	ann.step("its Node is deleted", func(ann terminal) {
		ann.run("kubectl delete node " + bobs)
		if status := bob.in(ann.t).eventually("kelp status", "its Node was deleted", "join again"); strings.Contains(status, "firewall") {
			ann.t.Errorf("the status blames a firewall:\n%s", status)
		}
	})

	ann.step("a route that overlaps the ranges comes and goes", func(ann terminal) {
		const warning = "network.podCIDR (10.244.0.0/16) overlaps the host's 10.244.7.0/24"
		asRoot(ann.t, ann.Host).run("ip route add 10.244.7.0/24 dev eth0")
		ann.prints("kelp status", warning)
		ann.prints("kelp doctor", warning)
		asRoot(ann.t, ann.Host).run("ip route del 10.244.7.0/24")
		ann.equals("kelp status | awk /overlaps/", "")
	})
	ann.step("the first host gets another address", func(ann terminal) {
		// Another host gives up its address, so that no other test can have it.
		moved := newHost(ann.t)
		asRoot(ann.t, moved).run("ip -4 address flush dev eth0")
		asRoot(ann.t, ann.Host).run(`ip -4 address flush dev eth0; ip address add "$1"/24 dev eth0`, moved.IPv4.String())
		advice := []string{"no longer has the advertised address " + ann.Host.IPv4.String(), "--advertise-address IP with one of " + moved.IPv4.String()}
		ann.prints("kelp status", advice...)
		ann.equals("kelp status -o json | jq .member.api", "null")
		ann.fails("kelp token create", advice...)
	})
}
