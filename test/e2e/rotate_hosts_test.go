//go:build e2e

package e2e

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"kelp/test/testhost"
)

var (
	rotationKills = flag.Int("rotation-kills", 0, "how often TestRotateUnderKills kills; with 0 the long tests of kelp rotate are skipped")
	rotationSeed  = flag.Uint64("rotation-seed", 1, "the seed of TestRotateUnderKills")
)

func needsRotationTarget(t *testing.T) {
	if *rotationKills == 0 {
		t.Skip("make test-rotation runs it")
	}
}

// secretWriter creates Secrets, and notes each that it is told exists.
const secretWriter = `for ((i = 0; i < 2000; i++)); do
	[ ! -e stop ] || exit 0
	if kubectl --request-timeout 5s create secret generic "$1-$i" --from-literal "name=$1-$i" >/dev/null 2>&1; then echo "$1-$i" >>acknowledged; fi
	sleep 1
done`

// checkAcknowledged reads every Secret that secretWriter has noted on a host.
func (s terminal) checkAcknowledged(writer terminal) {
	s.t.Helper()
	s.write("wanted", writer.run("sort acknowledged")+"\n")
	s.eventually(`kubectl get secrets -o json | jq -r '.items[] | select(.data.name == (.metadata.name | @base64)) | .metadata.name' | sort >stored`)
	s.equals("comm -23 wanted stored", "")
	s.t.Logf("%s acknowledged Secrets are there", s.run("wc -l <wanted"))
}

// startTogether starts the nodes at once, since those of the control plane wait for each other.
func startTogether(hosts ...terminal) {
	var jobs []job
	for _, s := range hosts {
		jobs = append(jobs, s.start(upCommand))
	}
	for _, j := range jobs {
		if code := j.wait(); code != 0 {
			fatalf(j.t, "kelp up: exit %d: %s", code, j.output())
		}
	}
}

// newThreeAndWorker returns the hosts of three control-plane nodes and of a worker.
func newThreeAndWorker(t *testing.T) (ann, bob, cy, dee terminal) {
	ann = newFirstHost(t, clusterSpec{})
	bob, cy = ann.invite("bob", clusterSpec{}, "--control-plane"), ann.invite("cy", clusterSpec{}, "--control-plane")
	bob.join("")
	cy.join("")
	return ann, bob, cy, ann.addWorker("dee", clusterSpec{})
}

// restoreElsewhere restores a snapshot of s on a new host.
func (s terminal) restoreElsewhere(file string) terminal {
	s.t.Helper()
	other := newUser(s.t, newHost(s.t), "zed", ordinary)
	other.reportOnFailure()
	check(s.t, other.CopyFile(s.Path(file), file))
	clusterSpec{}.configure(other)
	other.run(fmt.Sprintf("kelp snapshot restore %s --config kelp.yaml --timeout %v", file, patience))
	other.equals("kubectl get secret door -o jsonpath={.data.word} | base64 -d; kubectl get secrets -A >/dev/null", "sesame")
	return other
}

func TestRotateOnSeveralHosts(t *testing.T) {
	needsRotationTarget(t)
	ann, bob, cy, dee := newThreeAndWorker(t)
	nodes := []string{"kelp", cy.Host.Name, dee.Host.Name}
	bob.prepareRotation(nodes...)

	// Eve's node is removed, and keeps its keys. Fay's is down.
	eve, fay := ann.invite("eve", clusterSpec{}, "--control-plane"), ann.addWorker("fay", clusterSpec{})
	eve.join("")
	eve.run("kelp kubeconfig >old-kubeconfig; kelp down")
	ann.run("kubectl delete node " + eve.Host.Name)
	asEve := "kubectl --kubeconfig old-kubeconfig get nodes --server $(cat server)"
	eve.write("server", cy.run("kelp kubeconfig --advertised | awk '$1 == \"server:\" {print $2}'"))
	eve.run(asEve)

	bob.step("a node that is down is named", func(bob terminal) {
		keys := bob.run(keySums)
		fay.in(bob.t).run("kelp down")
		bob.fails("kelp rotate --yes", "node "+fay.Host.Name+": it is down", "kubectl delete node")
		dee.in(bob.t).fails("kelp rotate --yes", "is a worker")
		bob.equals(keySums, keys)
		bob.run("kubectl delete node " + fay.Host.Name)
	})
	bob.run("kelp snapshot save --other-nodes=false before.kelp")
	cy.run("cp " + dataDir(cy.Host.Name) + "/lib/etcd/member/snap/db old.db")
	writes := []job{ann.start(secretWriter, "ann"), cy.start(secretWriter, "cy")}

	var visitor terminal
	ann.step("one host begins, and is interrupted", func(ann terminal) {
		rotating, press := ann.startOnTerminal("exec kelp rotate")
		rotating.await("Replace the keys? [y/N]")
		press("y\r")
		rotating.await("Switching to the new keys on " + cy.Host.Name)
		press("\x03")
		rotating.wait()
		for _, s := range []terminal{ann, bob, dee} {
			s.in(ann.t).prints("kelp status 2>&1 || true", "rotation of the keys is unfinished", "kelp rotate")
		}
		bob.in(ann.t).eventually("kelp snapshot save during.kelp")
		visitor = ann.giveLogin(eve, "visitor", "--role view --all-namespaces")
		visitor.eventually("kubectl get services", "kubernetes")
		gus := ann.invite("gus", clusterSpec{}, "--control-plane")
		gus.fails(joinCommand()+" --token-file token --config kelp.yaml", "keys are being replaced")
	})
	bob.step("another finishes", func(bob terminal) {
		bob.prints("kelp rotate --yes 2>&1", "Finishing an interrupted rotation", "has new keys")
		bob.checkRotated(nodes...)
		visitor.in(bob.t).run(loginEnded)
		checkLoginEverywhere(bob, cy.in(bob.t), eve)
		bob.prints(whoAmI("batch", "/var/run/secrets/kubernetes.io/serviceaccount/token"), "system:serviceaccount:default:default")
		bob.run("kelp snapshot save --other-nodes=false after.kelp")
	})
	for i, s := range []terminal{ann, cy} {
		s.run("touch stop")
		writes[i].wait()
		s.equals(keySums, bob.run(keySums))
		bob.checkAcknowledged(s)
		s.checkAcknowledged(s)
	}
	cy.checkNoOldSecrets("old.db", dataDir(cy.Host.Name)+"/lib/etcd/member/snap/db")

	eve.step("the removed node's keys open nothing", func(eve terminal) {
		eve.fails(asEve, "You must be logged in")
		files := strings.Fields(eve.run("cd " + dataDir(eve.Host.Name) + "/lib/kelp/pki; ls *.key *.crt"))
		if len(files) != 8 {
			eve.t.Fatalf("the node has the keys %s", files)
		}
		for _, file := range files {
			old := eve.run("cat " + dataDir(eve.Host.Name) + "/lib/kelp/pki/" + file)
			if strings.Contains(ann.in(eve.t).run("cat "+dataDir("kelp")+"/lib/kelp/pki/*"), old) {
				eve.t.Errorf("the cluster still has the node's %s", file)
			}
		}
	})
	fay.step("the worker that missed it joins again with a new token", func(fay terminal) {
		fay.fails(joinCommand()+" --token-file token", "was revoked")
		fay.write("token", cy.in(fay.t).run("kelp token create"))
		fay.join("")
		cy.in(fay.t).startServerOn(fay.Host.Name, "at-fay")
		cy.in(fay.t).eventually("kubectl logs at-fay -c server", "listening")
		fay.run("kelp delete --yes")
	})
	cy.step("a control-plane node is replaced", func(cy terminal) {
		cy.run("kelp delete --yes")
		cy.equals("kubectl config get-contexts -o name", "")
		cy.write("token", ann.in(cy.t).run("kelp token create --control-plane"))
		cy.join("")
		cy.equals(keySums, bob.in(cy.t).run(keySums))
	})
	for _, s := range []terminal{dee, cy, bob, ann} {
		s.run("kelp down --now")
	}
	for _, file := range []string{"before.kelp", "after.kelp"} {
		bob.step(file, func(bob terminal) { bob.restoreElsewhere(file).run("kelp delete --yes") })
	}
	bob.step("during.kelp", func(bob terminal) {
		zed := bob.restoreElsewhere("during.kelp")
		zed.prints("kelp status", "rotation of the keys is unfinished")
		// The other nodes have come back as workers, under the new authority.
		for _, node := range nodes {
			zed.eventually(whoAmI("server-"+node, "/tmp/lasting"))
		}
		zed.prints("kelp rotate --yes 2>&1", "Finishing an interrupted rotation")
		for _, node := range nodes {
			zed.eventually(whoAmI("server-"+node, "/tmp/lasting") + "; " + whoAmI("server-"+node, "/tmp/token"))
		}
		zed.equals("kubectl get secret door -o jsonpath={.data.word} | base64 -d; kubectl get secrets -A >/dev/null", "sesame")
	})
}

// A second rotation follows the first, with pods in each kind of isolation.
func TestRotateOneNode(t *testing.T) {
	needsRotationTarget(t)
	for name, user := range map[string]testhost.UserOptions{"subordinate IDs": ordinary, "one ID": {SubIDs: testhost.NoSubIDs}} {
		t.Run(name, func(t *testing.T) {
			s := newCluster(t, clusterSpec{user: user})
			s.prepareRotation("kelp")
			const keepsToken = `containers: [{name: main, image: registry.test/toolbox:1, command: [sh, -c, 'cp /var/run/secrets/kubernetes.io/serviceaccount/token /tmp; trap "exit 0" TERM; sleep 86400 & wait']}]`
			isolated := map[string]string{"gvisor": "runtimeClassName: gvisor"}
			if user.SubIDs != testhost.NoSubIDs {
				isolated["own-users"] = "hostUsers: false"
			}
			for pod, field := range isolated {
				s.startPodSpec(pod, field+"\n"+keepsToken)
			}
			s.startPodSpec("web", "automountServiceAccountToken: false\ncontainers: [{name: main, image: registry.test/server:1}]")
			s.run("kubectl expose pod web --port 8080 --type LoadBalancer")
			s.eventually("curl -sf --max-time 5 127.0.0.1:8080", "web")
			asking := s.start("until [ -e stop ]; do curl -sf --max-time 5 127.0.0.1:8080 >/dev/null && echo answered || echo failed; sleep 0.2; done")
			for range 2 {
				began := time.Now()
				t.Log(s.run("kelp rotate --yes 2>&1"), "\n", time.Since(began))
			}
			s.run("touch stop")
			asking.wait()
			t.Logf("the published port answered %d times, and failed %d times", strings.Count(asking.output(), "answered"), strings.Count(asking.output(), "failed"))
			s.checkRotated("kelp")
			s.prints(whoAmI("batch", "/var/run/secrets/kubernetes.io/serviceaccount/token"), "system:serviceaccount:default:default")
			s.equals("kubectl get pod web -o jsonpath={..restartCount}", "0")
			s.eventually("curl -sf --max-time 5 127.0.0.1:8080", "web")
			// OpenSSL finds its way to the API server from either authority.
			for pod := range isolated {
				for _, kubeconfig := range []string{"old-kubeconfig", ".kube/config"} {
					s.run(`kubectl --kubeconfig "$2" config view --raw -o jsonpath={..certificate-authority-data} | base64 -d >authority
						curl -fsS --cacert authority -H "Authorization: Bearer $(kubectl exec "$1" -- cat /tmp/token)" "$3/api"`, pod, kubeconfig, s.status().APIServer)
				}
			}
			s.run("kelp down; " + upCommand)
			s.checkRotated("kelp")
		})
	}
}

func TestRotateAfterAnUpgrade(t *testing.T) {
	if needsRotationTarget(t); *released == "" {
		t.Skip("it needs an earlier kelp, given with -released")
	}
	earlier := onRelease(clusterSpec{})
	ann := newFirstHost(t, earlier)
	bob := ann.addWorker("bob", earlier)
	ann.prepareRotation(bob.Host.Name)
	check(t, ann.Install(kelpBinary, "kelp"))
	ann.fails("kelp rotate --yes", "older kelp", "kelp down")
	ann.upgrade()
	ann.fails("kelp rotate --yes", "node "+bob.Host.Name+": it runs an older kelp")
	bob.upgrade()
	ann.run("kelp rotate --yes")
	ann.checkRotated(bob.Host.Name)

	// The earlier kelp can be a worker of the rotated cluster, and no more.
	ann.invite("cy", earlier, "--control-plane").fails(joinCommand()+" --token-file token --config kelp.yaml", "too old")
	dee := ann.addWorker("dee", earlier)
	ann.startServerOn(dee.Host.Name, "at-dee")
	ann.eventually("kubectl logs at-dee -c server", "listening")
	ann.run("kelp down")
	earlier.prepare(ann)
	ann.fails(upCommand, "newer kelp")
}

func TestRotateAsRoot(t *testing.T) {
	needsRotationTarget(t)
	s, _ := newRoot(t)
	s.reportOnFailure()
	s.run(upCommand + "; cp .kube/config old-kubeconfig")
	rotating, press := s.startOnTerminal("exec kelp rotate")
	rotating.await("[y/N]")
	press("y\r")
	if code := rotating.wait(); code != 0 {
		t.Fatalf("exit %d: %s", code, rotating.output())
	}
	s.run("kubectl get nodes; kelp kubectl get nodes")
	s.fails("kubectl --kubeconfig old-kubeconfig get --raw /api", "You must be logged in")
	s.equals("kelp delete --yes; kubectl config get-contexts -o name", "")
}

// Each round kills the command, its host, another host or all hosts, a little into some step.
func TestRotateUnderKills(t *testing.T) {
	needsRotationTarget(t)
	ann, bob, cy, dee := newThreeAndWorker(t)
	all, nodes := []terminal{ann, bob, cy, dee}, []string{"kelp", dee.Host.Name}
	ann.prepareRotation(nodes...)
	random := rand.New(rand.NewPCG(*rotationSeed, 0))
	for round := range *rotationKills {
		host := all[random.IntN(3)]
		writes := ann.start(secretWriter, fmt.Sprint("round", round))
		rotating := host.start("exec kelp rotate --yes")
		steps := 1 + random.IntN(3)
		waitFor(t, func() error {
			if out := rotating.output(); strings.Count(out, " on ") < steps && !strings.Contains(out, "has new keys") {
				return fmt.Errorf("kelp rotate has printed:\n%s", out)
			}
			return nil
		})
		time.Sleep(time.Duration(random.Int64N(int64(4 * time.Second))))
		victims := [][]terminal{nil, {host}, {all[random.IntN(4)]}, all}[round%4]
		for _, s := range victims {
			s.killEverything()
		}
		_ = rotating.Process.Kill() // It may have ended.
		rotating.wait()
		t.Logf("round %d: killed the command and %d hosts after:\n%s", round, len(victims), rotating.output())
		startTogether(victims...)
		ann.run("touch stop")
		writes.wait()
		ann.run("rm stop")
	}
	cy.run("kelp rotate --yes")
	ann.checkRotated(nodes...)
	for _, s := range []terminal{ann, bob, cy} {
		s.checkAcknowledged(ann)
		s.equals(keySums, ann.run(keySums))
	}
}
