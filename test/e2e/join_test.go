//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	"kelp/test/testhost"
)

// impatient makes a lost node count as such after 20 s, not 50.
const impatient = "controllerManager: {flags: {node-monitor-grace-period: 20s, node-monitor-period: 1s}}\n" + quickLease

const quickLease = "kubelet: {config: {nodeLeaseDurationSeconds: 8}}\n"

func TestJoin(t *testing.T) {
	t.Parallel()
	ann := newFirstHost(t, clusterSpec{config: impatient})
	bob := ann.invite("bob", clusterSpec{
		user:   testhost.UserOptions{SubIDs: testhost.NoSubIDs},
		config: "kubelet: {config: {nodeLeaseDurationSeconds: 8}, flags: {node-labels: owner=bob, register-with-taints: \"lent=yes:PreferNoSchedule\"}}\n",
	}, "")
	bobs := bob.Host.Name

	ann.step("tokens that do not work", func(ann terminal) {
		bob := bob.in(ann.t)
		bob.fails("head -c 300 token | kelp join --token-file -", "truncated")
		bob.fails("echo hello | kelp join --token-file -", "not a kelp token")
		bob.write("short", ann.run("kelp token create --ttl 1s"))
		bob.eventually("sleep 1; ! kelp join --token-file short 2>&1", "expired")

		bob.write("revoked", ann.run("kelp token create --ttl 17m"))
		id := ann.run("kelp token list -o json | jq -r 'min_by(.expires).id'")
		ann.prints("kelp token list", id, "worker")
		ann.run("kelp token revoke " + id)
		ann.fails("kelp token revoke "+id, "there is no token")
		ann.equals("kelp token list -o json | jq length", "1")
		bob.fails("kelp join --token-file revoked", id, "or was revoked")

		check(ann.t, testhost.Partition(ann.Host, bob.Host))
		bob.fails("kelp join --token-file token", "cannot reach the cluster", ann.Host.IPv4.String())
		check(ann.t, testhost.Heal(ann.Host, bob.Host))
		bob.fails("kelp join --token-file token --name kelp", "has a node called kelp", "--name")
		bob.equals("kelp list -o json | jq length", "0")
	})

	bob.run(`{ printf '\xef\xbb\xbf# from ann\r\n\r\n'; fold -w 72 token | sed 's/$/\r/'; } >mail; mv mail token`)
	bob.join("")
	cy := ann.addWorker("cy", clusterSpec{config: quickLease})
	cys := cy.Host.Name

	ann.step("pods run and meet on all three", func(ann terminal) {
		ann.equals("kubectl get nodes -l owner=bob,kubernetes.io/running-in-user-namespace=true -o jsonpath='{..metadata.name} {..taints[*].key}'", bobs+" lent")
		ann.startServerOn("kelp", "at-ann")
		ann.startServerOn(bobs, "at-bob")
		ann.startServerOn(cys, "at-cy")
		ann.awaitReach("at-ann", "at-bob")
		ann.awaitReach("at-bob", "at-cy")
		ann.eventually("kubectl logs at-cy -c server", "listening")
		ann.eventually("kubectl top pod at-bob", "at-bob")
		ann.apply("apiVersion: v1\nkind: PersistentVolumeClaim\nmetadata: {name: data}\nspec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}")
		ann.startPodSpec("keeper", fmt.Sprintf("nodeSelector: {kubernetes.io/hostname: %s}\nvolumes: [{name: data, persistentVolumeClaim: {claimName: data}}]\n%s", bobs, idleContainer))
		bob.in(ann.t).prints("kelp status", "a worker of the cluster kelp", "running")
		bob.in(ann.t).fails("kelp kubectl get nodes", "is a worker")
		bob.in(ann.t).fails("kelp token create", "is a worker")
	})

	ann.step("a worker has a worker's rights", func(ann terminal) {
		cy := cy.in(ann.t)
		as := func(id string) string {
			return "kelp shell -- kelp-kube kubectl --kubeconfig /etc/kelp/" + id + ".kubeconfig "
		}
		cy.equals("kelp shell -- ls /var/lib/kelp/pki | xargs", "ca.crt kube-proxy.pem kubelet-server.pem kubelet.pem node-addons.pem")
		cy.fails(as("kubelet")+"get secrets -A", "forbidden")
		cy.fails(as("node-addons")+"get secrets -A", "forbidden")
		key := ann.run(`kubectl get node "$1" -o json | jq -r '.metadata.annotations["kelp/mesh-key"]'`, bobs)
		cy.fails(as("kubelet")+"annotate --overwrite node "+cys+" kelp/mesh-key="+key, "may not change the annotation")
		cy.fails(as("kubelet")+"annotate --overwrite node "+cys+" kelp/index=1", "may not change the annotation")
		cy.fails(as("kubelet")+"annotate --overwrite node "+bobs+" kelp/endpoint=192.0.2.9:9", "orbidden")
		cy.fails(as("kubelet")+"label --overwrite node "+cys+" kubernetes.io/hostname=kelp", "must be its name")
		ip := ann.run("kubectl get pod at-bob -o jsonpath={.status.podIP}")
		cy.fails(as("kubelet")+"get pod at-cy -o json | jq --arg ip "+ip+` '.status.podIP = $ip | .status.podIPs = [{ip: $ip}] | del(.metadata.resourceVersion)' | `+
			as("kubelet")+"replace --raw /api/v1/namespaces/default/pods/at-cy/status -f -", "is not an address of the node")
		cy.fails(`echo '{"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "keys"},
			"spec": {"hostPath": {"path": "/var/lib/kelp"}, "capacity": {"storage": "1"}, "accessModes": ["ReadWriteOnce"]}}' | `+as("node-addons")+"create -f -", "only folders of its own")
	})

	ann.apply(`apiVersion: apps/v1
kind: Deployment
metadata: {name: mobile}
spec:
  selector: {matchLabels: {app: mobile}}
  template:
    metadata: {labels: {app: mobile}}
    spec:
      affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [{matchExpressions: [{key: movable, operator: Exists}]}]}}}
      tolerations: [{key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 1}]
      containers: [{name: main, image: registry.test/server:1}]`)
	ann.run("kubectl label node " + cys + " movable=yes")
	ann.awaitRollout("deployment/mobile")
	ann.run("kubectl label node kelp movable=yes")

	ann.step("a partition and a killed worker", func(ann terminal) {
		check(ann.t, testhost.Partition(ann.Host, bob.Host))
		cy.in(ann.t).loseCertificates()
		cy.in(ann.t).killEverything()
		ann.awaitNodeReady(bobs, "Unknown")
		check(ann.t, testhost.Heal(ann.Host, bob.Host))
		ann.eventually("kubectl get pods -l app=mobile --field-selector spec.nodeName=kelp,status.phase=Running -o name", "mobile")

		cy.in(ann.t).run(upCommand)
		ann.awaitNodeReady(bobs, "True")
		ann.awaitReach("at-bob", "at-cy")
		ann.awaitReach("at-ann", "at-bob")
	})

	ann.step("a deleted node is shut out", func(ann terminal) {
		cy := cy.in(ann.t)
		server := strings.TrimSpace(ann.run("kelp status -o json | jq -r .member.api"))
		cy.run("for f in ca.crt kubelet.pem; do kelp shell -- cat /var/lib/kelp/pki/$f >node-$f; done")
		kubectl := "kubectl --server https://" + server + " --certificate-authority node-ca.crt --client-certificate node-kubelet.pem --client-key node-kubelet.pem "
		watch := cy.start(kubectl + "get services --watch")
		watch.await("kubernetes")
		bobsPod := ann.run("kubectl get pod at-bob -o jsonpath={.status.podIP}")
		fetch := "kelp shell -- timeout 3 wget -qO- " + bobsPod + ":8080"
		cy.eventually(fetch, "at-bob")

		ann.fails("kubectl delete node kelp", "that node's own API server")
		ann.run("kubectl delete node " + cys)
		cy.eventually("! "+kubectl+"get services 2>&1", "no longer a member")
		if watch.wait() < 0 {
			ann.t.Error("the watch went on")
		}
		cy.eventually(connectFrom("kelp shell --", bobsPod), "timed out")
		ann.awaitReach("at-ann", "at-bob")
		cy.fails("kelp up", "no longer a member", "join again")
		cy.run("kelp down")
		cy.fails("kelp up", "no longer a member", "join again")
		cy.join("")
		ann.awaitNodeReady(cys, "True")
	})

	bob.run("kelp delete --yes")
	bob.awaitNoProcess()
	ann.fails("kubectl get node "+bobs, "NotFound")
}

// loseCertificates leaves a worker as after years on a shelf: with none that
// the API accepts.
func (s terminal) loseCertificates() {
	s.t.Helper()
	s.run("kelp shell -- sh -c 'rm /var/lib/kelp/pki/*.pem'")
}

func TestLocalNodes(t *testing.T) {
	t.Parallel()
	s := newCluster(t, clusterSpec{flags: "--nodes 3", prepare: func(s terminal) {
		s.fails("kelp up --nodes 0", "--nodes")
		s.fails("kelp up --advertise-address 192.0.2.250", "is not an address of this host", s.Host.IPv4.String())
	}})
	s.equals(`kubectl get nodes -o jsonpath='{..metadata.name} {..conditions[?(@.type=="Ready")].status}'`, "kelp kelp-2 kelp-3 True True True")
	s.startServerOn("kelp-2", "two")
	s.startServerOn("kelp-3", "three")
	s.awaitReach("two", "three")
	s.equals("kelp token list -o json | jq length", "0")
	s.fails("kelp token create --control-plane", "--advertise-address")
	s.equals("kelp --name kelp-3 shell -- hostname", "kelp-3")

	s.run("kelp down")
	s.awaitNoProcess()
	job := s.start("exec " + upCommand + " --foreground")
	job.await("is up")
	s.awaitReach("three", "two")
	s.equals("kelp status -o json | jq -c .siblings", `{"kelp-2":"running","kelp-3":"running"}`)

	s.run("kelp delete --yes")
	if code := job.wait(); code != 0 {
		t.Errorf("exit %d: %s", code, job.output())
	}
	s.awaitNoProcess()
	s.equals("ls "+stateDir+"/clusters", "")
}
