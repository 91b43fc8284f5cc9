//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"kelp/test/images"
	"kelp/test/testhost"
)

func TestUpgradeWithOldWorkers(t *testing.T) {
	needRelease(t)
	ann := newFirstHost(t, onRelease(clusterSpec{flags: "--nodes 2"}))
	bob := ann.addWorker("bob", onRelease(clusterSpec{user: testhost.UserOptions{SubIDs: 4 * 65536}}))
	cy := ann.addWorker("cy", onRelease(clusterSpec{user: testhost.UserOptions{SubIDs: testhost.NoSubIDs}}))
	bobs, cys := bob.Host.Name, cy.Host.Name
	// Where hosts share the kelp file, a worker may well get the new one first.
	dee := ann.addWorker("dee", clusterSpec{})
	ann = ann.with("BOB="+bobs, "CY="+cys)
	ann.loadToolboxAndSecret()
	for tag := range strings.FieldsSeq("early late") {
		ann.saveImage(images.OCIArchive, "localhost/app:"+tag, tag+".tar")
	}
	ann.run("kelp image load early.tar")
	stored := storedData{}
	stored.store(ann, "kelp", "plain")
	stored.store(ann, "kelp-2", "plain")
	stored.store(ann, bobs, "plain", "users", "both")
	stored.store(ann, cys, "plain")
	stored.store(ann, dee.Host.Name, "plain")
	stored.checkTraffic(ann, dee.Host.Name+"-plain")
	ann.run("kelp snapshot save --volumes old.kelp")
	ann.run(`kubectl expose pod $BOB-plain --name front --type LoadBalancer --port 8080 --target-port 80`)
	const front = "curl -sf --max-time 5 127.0.0.1:8080/5:6"
	ann.eventually(front, "5:6")
	const containers = `kubectl get pod $BOB-plain $BOB-users $BOB-both $CY-plain -o jsonpath='{..containerStatuses[*].containerID}'`
	running := ann.run(containers)
	works := func(ann terminal) {
		stored.check(ann)
		for _, node := range []string{"kelp-2", bobs, cys} {
			stored.checkTraffic(ann, node+"-plain")
		}
		ann.eventually(front, "5:6")
		ann.eventually(`kubectl exec $CY-plain -- timeout 5 wget -qO- $(kubectl get service front -o jsonpath={..ingress..ip}):8080/5:6`, "5:6")
		ann.eventually("kubectl top pod $BOB-plain", bobs)
		ann.eventually(`[ -z "$(kubectl get nodes -o jsonpath={..taints})" ]`)
	}

	check(t, ann.Install(kelpBinary, "kelp"))
	ann.part("the new command starts a worker of --nodes beside the old first node", func(ann terminal) {
		ann.run("kelp down --name kelp-2; " + upCommand)
		stored.checkTraffic(ann, "kelp-2-plain")
	})
	ann.upgrade()
	ann.part("the old workers go on", func(ann terminal) {
		works(ann)
		ann.equals(containers, running)
		port := forwardedPort.FindStringSubmatch(ann.start("exec kubectl port-forward --address 127.0.0.1 $BOB-plain :80").await("-> 80"))[1]
		ann.equals("curl -sf 127.0.0.1:"+port+"/5:6", "5:6")
		ann.equals("kelp status -o json | jq -c '[.healthy, .siblings]'", `[true,{"kelp-2":"running"}]`)
	})
	ann.part("their mesh bears loss", func(ann terminal) {
		check(ann.t, errors.Join(ann.Host.SetLoss(1), cy.Host.SetLoss(1)))
		defer func() { check(ann.t, errors.Join(ann.Host.SetLoss(0), cy.Host.SetLoss(0))) }()
		storedData{"kelp-plain": stored["kelp-plain"]}.checkTraffic(ann, cys+"-plain")
		storedData{cys + "-plain": stored[cys+"-plain"]}.checkTraffic(ann, "kelp-plain")
	})
	ann.part("an old worker takes new pods and volumes", func(ann terminal) { stored.store(ann, bobs, "gvisor") })
	ann.part("images reach an old worker", func(ann terminal) {
		ann.equals("kelp image load late.tar", "localhost/app:late")
		ann.wantOutput(cys, "localhost/app:late", "cat /name", "localhost/app:late")
		ann.prints("kelp image list --node $BOB", "localhost/app:late")
	})
	// An old worker would ignore the tag, and replace the image that the archive names.
	const later = "older kelp, and catches up when it is upgraded"
	ann.part("a load with a tag waits for its upgrade", func(ann terminal) {
		ann.equals("kelp image load --tag localhost/app:tagged late.tar 2>notes", "localhost/app:tagged")
		ann.prints("cat notes", bobs, later)
		ann.fails("kelp image load --tag localhost/app:tagged --node $BOB late.tar", "older kelp")
	})
	ann.part("so does a removal", func(ann terminal) { ann.prints("kelp image rm localhost/app:early 2>&1", bobs, later) })
	ann.part("so does a build", func(ann terminal) {
		ann.prints(`printf 'FROM localhost/toolbox:1\nRUN touch /new\n' | kelp build -t localhost/app:built -f - $(mktemp -d) 2>&1`, bobs, later)
	})
	ann.part("a snapshot leaves out an old worker's data only when told to", func(ann terminal) {
		ann.fails("kelp snapshot save all.kelp", bobs, "older kelp", "--partial")
		ann.run("kelp snapshot save --partial all.kelp")
	})
	cy.part("an old worker restarts, and joins again", func(cy terminal) {
		cy.loseCertificates()
		cy.run("kelp down; " + upCommand)
		cy.write("token", ann.in(cy.t).run("kelp token create"))
		cy.run("kelp down")
		cy.join("")
	})

	bob.upgrade()
	cy.upgrade()
	ann.part("the upgraded workers have their data", works)
	ann.part("and catch up on images", func(ann terminal) {
		ann.eventually(`kelp image list -o json --node $BOB | jq -c '[.[].name | select(startswith("localhost/app:"))[14:]] | sort'`, `["built","late","tagged"]`)
		ann.wantOutput(cys, "localhost/app:built", "ls /new", "/new")
	})
	for _, s := range []terminal{ann, bob, cy, dee} {
		s.eventually("kelp status -o json | jq .healthy", "true")
	}
	ann.part("the release's snapshot restores as the first node", func(ann terminal) {
		for _, s := range []terminal{bob, cy, dee} {
			s.in(ann.t).run("kelp down --now")
		}
		ann.run("kelp delete --yes; kelp snapshot restore old.kelp; kelp image load toolbox.tar")
		storedData{"kelp-plain": stored["kelp-plain"]}.check(ann)
		ann.equals("kubectl get nodes -o name", "node/kelp")
	})
}

// steadyWriter creates Secrets through this host's API server, and notes each that it is told exists.
const steadyWriter = `kubectl config view --raw -o json >config.json
jq -r '.users[0].user | .["client-certificate-data", "client-key-data"] | @base64d' config.json >admin.pem
server=$(jq -r '.clusters[0].cluster.server' config.json)
for ((i = 0; i < 20000; i++)); do
	[ ! -e stop ] || exit 0
	if curl -sfk --max-time 5 --cert admin.pem -o /dev/null "$server/api/v1/namespaces/default/secrets" -H 'Content-Type: application/json' \
		-d '{"metadata": {"name": "'$1-$i'"}, "stringData": {"own": "'$1-$i'"}}'; then echo "$1-$i" >>acknowledged; fi
	sleep 0.25
done`

func TestUpgradeOfThreeControlPlanes(t *testing.T) {
	needRelease(t)
	ann := newFirstHost(t, onRelease(clusterSpec{}))
	hosts := []terminal{ann, ann.invite("bob", onRelease(clusterSpec{}), "--control-plane"), ann.invite("cy", onRelease(clusterSpec{}), "--control-plane")}
	bob, cy := hosts[1], hosts[2]
	bob.join("")
	cy.join("")
	ann.loadToolboxAndSecret()
	stored := storedData{}
	for _, node := range []string{"kelp", bob.Host.Name, cy.Host.Name} {
		stored.store(ann, node, "plain")
	}
	ann.run("kubectl expose pod kelp-plain --name front --type LoadBalancer --port 8080 --target-port 80")
	ann.eventually("kubectl get service front -o jsonpath={..ingress..ip}", "127.0.0.1")

	// The writers have accounts of their own, so that they are not among the owner's processes.
	var writers []terminal
	var jobs []job
	for _, s := range hosts {
		w := newUser(t, s.Host, "writer", ordinary)
		w.write(".kube/config", s.run("kelp kubeconfig"))
		w.run(`kubectl config set-cluster $(kubectl config current-context) --server https://"$1"; touch acknowledged`, s.run("kelp status -o json | jq -r .member.api"))
		writers, jobs = append(writers, w), append(jobs, w.start(steadyWriter, s.Name))
	}
	allWrite := func() {
		for _, w := range writers {
			w.eventually(fmt.Sprintf("[ $(wc -l <acknowledged) -ge $((%s + 5)) ]", w.run("wc -l <acknowledged")))
		}
	}
	allWrite()
	bob.upgrade()
	allWrite()
	cy.upgrade()
	allWrite()

	// The first node's restart hands the controllers to the new kelp, while the old one still runs its own.
	ann.run("kelp down")
	bob.eventually("kubectl --request-timeout 10s -n kube-system get lease kelp-controllers -o jsonpath={.spec.holderIdentity}", "host")
	ann.run(upCommand)
	allWrite()
	bob.part("old and new do not undo each other's work", func(bob terminal) {
		stored.check(bob)
		stored.checkTraffic(bob, "kelp-plain")
		// Each control plane puts back its own objects once a minute.
		changes := func(object string) job {
			return bob.start("exec kubectl get --watch-only --request-timeout 70s -o name " + object)
		}
		for watch, most := range map[job]int{changes("service/front"): 30, changes("clusterrole/kelp:node"): 0, changes("clusterrole/kelp:worker"): 0} {
			watch.wait()
			if count := strings.Count(watch.output(), "/"); count > most {
				bob.t.Errorf("%d changes in 70 s, want at most %d: %.80s", count, most, watch.output())
			}
		}
		for _, s := range hosts[1:] {
			s.in(bob.t).eventually("kelp status -o json | jq .healthy", "true")
		}
	})
	ann.upgrade()
	allWrite()

	var written []string
	for i, w := range writers {
		w.run("touch stop")
		jobs[i].wait()
		written = append(written, strings.Fields(w.run("cat acknowledged"))...)
	}
	for _, s := range hosts {
		kept := s.eventually(`kubectl get secrets -o json | jq -r '.items[] | select((.data.own // "" | @base64d) == .metadata.name).metadata.name'`) + "\n"
		for _, name := range written {
			if !strings.Contains(kept, name+"\n") {
				t.Errorf("%s's node lacks the Secret %s", s.Name, name)
			}
		}
	}
	t.Log(len(written), "writes were acknowledged")
	stored.check(ann)
	stored.checkTraffic(ann, cy.Host.Name+"-plain")
	ann.eventually("kubectl get service front -o jsonpath={..ingress..ip}", ".255.254")
	for _, s := range hosts {
		s.eventually("curl -sf --max-time 5 127.0.0.1:8080/5:6", "5:6")
		s.eventually("kelp status -o json | jq .healthy", "true")
	}
}
