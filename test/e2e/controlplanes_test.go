//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"
)

// writer creates ConfigMaps through one API server, and notes each that it is told exists.
const writer = `for ((i = 0; i < 2000; i++)); do
	[ ! -e stop ] || exit 0
	if kubectl --request-timeout 5s create configmap "$1-$i" >/dev/null 2>&1; then echo "$1-$i" >>acknowledged; fi
	sleep 0.2
done`

func TestControlPlanes(t *testing.T) {
	t.Parallel()
	// It begins as a cluster of one host, whose etcd knows no network.
	ann := newCluster(t, clusterSpec{})
	ann.fails("kelp token create", "--advertise-address", ann.Host.IPv4.String())
	ann.run("kelp down && " + upCommand + " --advertise-address " + ann.Host.IPv4.String())
	bob, cy := ann.invite("bob", clusterSpec{}, "--control-plane"), ann.invite("cy", clusterSpec{}, "--control-plane")
	joining := bob.start(joinCommand() + " --token-file token --config kelp.yaml")
	cy.join("")
	if code := joining.wait(); code != 0 {
		t.Fatalf("exit %d: %s", code, joining.output())
	}
	// The third to join prefers the first control-plane node.
	dee := ann.addWorker("dee", clusterSpec{})
	dee.prints("kelp logs node | grep 'Using an API server' | tail -n 1", ann.run("kubectl get node kelp -o jsonpath='{.status.addresses[0].address}'")+":")
	bob.equals("kubectl get nodes -l node-role.kubernetes.io/control-plane -o name | wc -l", "3")
	bob.equals("kubectl -n kube-system get lease kelp-controllers -o jsonpath={.spec.holderIdentity}", "kelp")

	checkLoginEverywhere(bob, cy, dee)

	bob.startNetPodsOn(bob, bob.Host.Name, "balanced")
	client := bob.startNetPodsOn(dee, dee.Host.Name, "client")[0]
	bob.netService("before", "balanced", 80, "type: LoadBalancer")
	before := bob.balancerAddrs("before")[0]

	// A program on Ann's host serves a Service.
	const endpoints = `kubectl --request-timeout 10s get endpointslices -l kubernetes.io/service-name=db -o json | jq -c '[.items[].endpoints[] | select(.conditions.ready != false) | .addresses[]]'`
	ann.apply(`{apiVersion: v1, kind: Service, metadata: {name: db}, spec: {ports: [{port: 5432}]}}
---
{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, metadata: {name: db, labels: {kubernetes.io/service-name: db}}, addressType: IPv4, endpoints: [{addresses: [192.0.2.9]}]}`)
	ann.start("exec kelp connect --serve db -- sleep 3600")
	bob.eventually(endpoints+" | grep -v 192.0.2.9", "10.244.0.")

	// Ann's host leads the controllers and serves the worker, and is lost in mid-write.
	annWrites, bobWrites := ann.start(writer, "ann"), bob.start(writer, "bob")
	ann.eventually("[ $(wc -l <acknowledged) -ge 5 ]")
	ann.killEverything()
	annWrites.wait()

	bob.step("the rest goes on", func(bob terminal) {
		bob.eventually("kubectl --request-timeout 10s create configmap after --dry-run=client -o yaml | kubectl --request-timeout 10s apply -f -")
		bob.run(`kubectl create deployment web --image registry.test/server:1 --dry-run=client -o json |
			jq --arg node "$1" '.spec.template.spec.nodeSelector["kubernetes.io/hostname"] = $node' | kubectl create -f -`, dee.Host.Name)
		bob.awaitRollout("deployment/web")
		bob.eventually("kubectl logs deployment/web", "listening")
		bob.run("touch stop")
		bob.eventually(endpoints, `["192.0.2.9"]`)
		bobWrites.wait()
	})
	bob.step("and so do LoadBalancers, old and new", func(bob terminal) {
		bob.netService("after", "balanced", 81, "type: LoadBalancer")
		awaitAnswer(bob.t, client, before, 80, "balanced", anyClient)
		awaitAnswer(bob.t, client, bob.balancerAddrs("after")[0], 81, "balanced", anyClient)
		for _, host := range []terminal{bob, cy, dee} {
			awaitAnswer(bob.t, host, netLoopback, 8080, "balanced", anyClient)
			awaitAnswer(bob.t, host, netLoopback, 8081, "balanced", anyClient)
		}
	})
	written := strings.Fields(ann.run("cat acknowledged") + " " + bob.run("cat acknowledged"))
	all := "kubectl --request-timeout 20s get configmaps " + strings.Join(written, " ") + " -o name | wc -l"
	cy.equals(all, fmt.Sprint(len(written)))

	bob.step("any control-plane node saves a snapshot", func(bob terminal) {
		bob.run("kelp snapshot save --other-nodes=false all.kelp")
		eve := newUser(bob.t, newHost(bob.t), "eve", ordinary)
		eve.reportOnFailure()
		check(bob.t, eve.CopyFile(bob.Path("all.kelp"), "all.kelp"))
		clusterSpec{}.configure(eve)
		eve.run(fmt.Sprintf("kelp snapshot restore all.kelp --config kelp.yaml --timeout %v", patience))
		eve.equals(all, fmt.Sprint(len(written)))
		eve.equals("kubectl get nodes -o jsonpath='{..metadata.name} {..podCIDR}'", bob.Host.Name+" "+bob.run("kubectl get node kelp -o jsonpath={.spec.podCIDR}"))
		// The saved cluster's credentials stay valid.
		eve.write("old", bob.run("kelp kubeconfig"))
		eve.equals("kubectl --kubeconfig old --server "+eve.status().APIServer+" get configmap after -o name", "configmap/after")
		eve.startPod("new", "registry.test/toolbox:1")
	})
	ann.step("the lost host comes back", func(ann terminal) {
		ann.run(upCommand)
		ann.equals(all, fmt.Sprint(len(written)))
	})
	cy.step("a node that joined names what it has lost", func(cy terminal) {
		data := dataDir(cy.Host.Name)
		cy.run("kelp down")
		cy.refusesDamage("rm", data+"/lib/etcd/member", "join again")
		// Without its own mark, it learns of the loss from the others.
		cy.run("rm " + data + "/lib/kelp/etcd-served")
		cy.refusesDamage("rm", data+"/lib/etcd/member", "join again")
		// They also have its keys.
		cy.run("truncate -s 100 " + data + "/lib/kelp/pki/etcd-ca.key; " + upCommand)
		cy.equals(all, fmt.Sprint(len(written)))
	})
	ann.step("two leave, and the last goes on", func(ann terminal) {
		for _, s := range []terminal{cy, bob} {
			if r := s.in(ann.t).try("kelp delete --yes"); r.code != 0 || strings.Contains(r.stderr, "could not leave") {
				ann.t.Fatal(r)
			}
		}
		ann.eventually("kubectl --request-timeout 10s create configmap alone --dry-run=client -o yaml | kubectl --request-timeout 10s apply -f -")
		ann.equals("kubectl get nodes -o name | wc -l", "2")
	})
}
