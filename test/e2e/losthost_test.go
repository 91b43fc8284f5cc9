//go:build e2e

package e2e

import (
	"flag"
	"fmt"
	"testing"

	"kelp/test/testhost"
)

var lostHost = flag.Bool("lost-host", false, "run TestFirstHostIsLostForGood")

func TestFirstHostIsLostForGood(t *testing.T) {
	if !*lostHost {
		t.Skip("make test-lost-host runs it")
	}
	const withRegistry = "registry: {enabled: true}\n"
	ann := newFirstHost(t, clusterSpec{config: withRegistry})
	bob, cy := ann.invite("bob", clusterSpec{config: withRegistry}, "--control-plane"), ann.invite("cy", clusterSpec{}, "--control-plane")
	cy.join("")
	ann.eventually("kelp status", "no other control-plane node has a copy of the registry")
	bob.join("")
	bobs, cys := bob.Host.Name, cy.Host.Name
	push := func(s terminal, word string) {
		s.t.Helper()
		s.run(`printf 'FROM registry.test/toolbox:1\nRUN echo %s >/word\n' $1 | kelp build -t localhost:5001/app:1 --push -f - $(mktemp -d)`, word)
	}
	// wantWord runs the image in a new pod, which must not have a copy that the node had.
	pods := 0
	wantWord := func(s terminal, node, word string) {
		s.t.Helper()
		pods++
		s.startPodSpec(fmt.Sprint("app-", pods), "nodeName: "+node+"\nterminationGracePeriodSeconds: 1\ncontainers: [{name: c, image: 'localhost:5001/app:1', imagePullPolicy: Always}]")
		s.equals(fmt.Sprintf("kubectl exec app-%d -- cat /word; kubectl delete pod app-%[1]d >/dev/null", pods), word)
	}
	push(ann, "first")
	wantWord(ann, cys, "first")
	bob.eventually("curl -fsS localhost:5001/v2/app/tags/list", `["1"]`)
	ann.killEverything()

	bob.step("the others do all that the first did", func(bob terminal) {
		cy := cy.in(bob.t)
		bob.eventually("kubectl --request-timeout 10s create configmap after --dry-run=client -o yaml | kubectl --request-timeout 10s apply -f -")
		wantWord(bob, cys, "first")
		bob.fails("kelp snapshot save all.kelp", "the node kelp cannot give", "--partial", "kubectl delete node")
		bob.run("kubectl delete node kelp")

		cy.write("extra.yaml", "{apiVersion: v1, kind: ConfigMap, metadata: {name: from-cy}}")
		cy.run("echo 'manifests: [extra.yaml]' >>kelp.yaml; " + upCommand + " --config kelp.yaml")
		cy.run("kubectl get configmap from-cy; kubectl -n kube-public get configmap local-registry-hosting")
		cy.run(upCommand + " --registry")
		push(cy, "second")
		wantWord(bob, bobs, "second")
	})
	dee := cy.addWorker("dee", clusterSpec{user: testhost.UserOptions{SubIDs: testhost.NoSubIDs}})
	dees := dee.Host.Name
	wantWord(bob, dees, "second")
	dee.run("kelp shell -- sh -c 'echo by dee >/data/file'")
	dee.fails(upCommand+" --registry", "only a control-plane node")
	bob.keepNote(bobs)
	bob.keepNote(cys)
	bob.run("kubectl taint node $1 trust=low:NoSchedule; kelp snapshot save all.kelp", dees)
	uids := bob.run(notesUIDs)
	for _, s := range []terminal{bob, cy, dee} {
		s.killEverything()
	}

	eve := newUser(t, newHost(t), "eve", ordinary)
	eve.reportOnFailure()
	check(t, eve.CopyFile(bob.Path("all.kelp"), "all.kelp"))
	clusterSpec{}.configure(eve)
	restore := fmt.Sprintf("kelp snapshot restore all.kelp --config kelp.yaml --timeout %v", patience)
	whole := func(s terminal) {
		s.t.Helper()
		s.awaitNote(bobs)
		s.awaitNote(cys)
		s.equals(notesUIDs, uids)
		s.equals(fmt.Sprintf("kubectl get node %s -o jsonpath='{.spec.taints[?(@.key==\"trust\")].value}'", dees), "low")
		wantWord(s, cys, "second")
	}
	eve.step("all come back on one host", func(eve terminal) {
		eve.run(restore)
		whole(eve)
		eve.run("kelp down --now; " + upCommand)
		eve.equals("kelp shell --name kelp-3 -- cat /data/file; kelp status --name kelp-3 -o json | jq .subordinateIDs", "by dee\n0")
		eve.run("kelp delete --yes")
		eve.equals("kelp list -o json | jq length", "0")
	})
	eve.step("or on several", func(eve terminal) {
		eve.run(restore+" --advertise-address $1 --skip-node $2", eve.Host.IPv4.String(), cys)
		fay := eve.invite("fay", clusterSpec{}, "--control-plane").with("KELP_CLUSTER=" + cys)
		check(eve.t, fay.CopyFile(eve.Path("all.kelp"), "all.kelp"))
		fay.fails(joinCommand()+" --token-file token --snapshot all.kelp --name other", `no files of a node "other"`, cys)
		fay.join("--snapshot all.kelp")
		whole(fay)
		fay.equals("kubectl get nodes -l node-role.kubernetes.io/control-plane -o name | wc -l", "2")
	})
}
