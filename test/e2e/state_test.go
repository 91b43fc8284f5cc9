//go:build e2e

package e2e

import (
	"syscall"
	"testing"
)

// nodeDir is the folder of the default cluster's first node, from the user's home.
const nodeDir = stateDir + "/clusters/kelp/nodes/kelp"

// The state folder is a project's, with files of the user's under names that kelp uses too.
func TestAStateFolderInUse(t *testing.T) {
	t.Parallel()
	s := newUser(t, newHost(t), "ann", ordinary)
	s = s.with("KELP_HOME="+s.Path("project"), "KELP_CLUSTER=ci")
	s.reportOnFailure()
	for _, name := range []string{
		"tmp/Gemfile", "tmp/Gemfile.lock", "tmp/deleted-mail/1", "payloads/a", "payloads/a.lock",
		"clusters/prod/apps.yaml", "clusters/edge/cluster.json", "clusters/edge/kubeconfig",
	} {
		s.write("project/"+name, "the user's own")
	}
	s.run("find project -type f -exec sha256sum {} + >sums")

	s.step("a folder that kelp did not make is no cluster", func(s terminal) {
		for _, name := range []string{"prod", "edge"} {
			s.fails("kelp up --name "+name, "kelp did not make", "clusters/"+name)
			s.fails("kelp delete --yes --name "+name, "kelp did not make", "clusters/"+name)
		}
		s.run("kelp delete --name nosuch")
	})
	s.step("a kubeconfig that kubectl could not write is refused first", func(s terminal) {
		s.run("mkdir locked; touch frozen locked/config; chmod 444 frozen; chmod 555 locked")
		s.fails("kelp up --kubeconfig frozen", "frozen is read-only", "--kubeconfig")
		s.fails("kelp up --kubeconfig locked/config", "locked is read-only", "--kubeconfig")
		s.equals("ls project/clusters | xargs", "edge prod")
	})

	s.run(upCommand + " --nodes 2")
	const states = "kelp list -o json | jq -r '.[] | select(.name | startswith(\"ci\")) | .name + \" \" + .state' | xargs"
	s.step("another job cannot take the worker for its cluster", func(s terminal) {
		s.fails("kelp up --name ci-2", `a node of the cluster "ci"`, "another --name")
		s.fails("kelp delete --yes --name ci-2", "nothing was deleted", "kelp --name ci delete --node ci-2")
		s.equals(states, "ci running ci-2 running")
	})
	s.step("a mount in a cluster's folder stops delete before it changes anything", func(s terminal) {
		inside := s.Path("project/clusters/ci/nodes/ci/data/mounted")
		admin(s).run(`mkdir "$1"; mount -t tmpfs data "$1"`, inside)
		s.fails("kelp delete --yes", inside, "unmount")
		s.equals(states, "ci running ci-2 running")
		admin(s).run(`umount "$1"`, inside)
	})
	s.step("a worker whose record is damaged is still stopped and reported", func(s terminal) {
		s.run("kelp down --name ci-2; cp project/clusters/ci-2/cluster.json record; : >project/clusters/ci-2/cluster.json")
		s.prints("kelp status", "ci-2/cluster.json is damaged")
		s.fails(upCommand, "ci-2/cluster.json is damaged")
		s.run("cp record project/clusters/ci-2/cluster.json")
	})
	s.step("the worker is deleted on purpose", func(s terminal) {
		s.fails("kelp delete --yes --node ci-3", "--node", "ci-3")
		s.run("kelp delete --yes --node ci-2")
		s.equals(states, "ci running")
		s.equals("kubectl get nodes -o name", "node/ci")
	})
	s.run("kelp delete --yes; sha256sum --check sums")
	s.equals("ls project/clusters | xargs", "edge prod")
}

func TestACleanerOfOldFiles(t *testing.T) {
	t.Parallel()
	s := newCluster(t, clusterSpec{}).with("STATE="+stateDir, "NODE="+nodeDir)
	keeper := s.component("keeper")
	one := func(s terminal) {
		s.t.Helper()
		if now, planes := s.component("keeper"), s.count("control-plane"); now != keeper || planes != 1 {
			s.t.Fatalf("the keeper was %+v and is %+v, with %d control planes", keeper, now, planes)
		}
	}
	s.step("the lock, the socket, the record and the kubeconfig come back", func(s terminal) {
		s.run("rm $NODE/{lock,host,control.sock} $STATE/clusters/kelp/{cluster.json,kubeconfig}")
		s.eventually("kelp status -o json | jq -r .state", "running")
		s.run(upCommand)
		s.equals("kelp kubectl get nodes -o name", "node/kelp")
		one(s)
	})
	s.step("no second node starts while the keeper cannot put them back", func(s terminal) {
		check(s.t, s.Host.Signal(keeper.PID, syscall.SIGSTOP))
		s.run("rm $NODE/{lock,host,control.sock}")
		s.fails("kelp up --timeout 2s", "timed out")
		check(s.t, s.Host.Signal(keeper.PID, syscall.SIGCONT))
		s.run(upCommand)
		one(s)
	})
	s.step("the programs come back", func(s terminal) {
		s.run("find $STATE/payloads -type f -delete")
		s.equals("kelp shell -- echo here", "here")
		s.prints("kelp image list", "pause")
		s.startPod("after", "registry.test/toolbox:1")
		one(s)
	})
	s.step("their folder does not, and kelp says so", func(s terminal) {
		s.run("kubectl delete pod after --grace-period 1; rm -r $STATE/payloads")
		s.fails(upCommand, "payloads/", "was removed", "kelp down")
		s.run("kelp down; " + upCommand)
		s.prints("kelp image list", "pause")
	})
	s.step("a node whose folder is gone stops", func(s terminal) {
		s.run("mv $STATE/clusters/kelp aside")
		s.awaitNoProcess()
	})
}

// Each host has the state folder through a FUSE mount of its own, and so has its own locks.
func TestAHomeWhoseLocksAreLocal(t *testing.T) {
	t.Parallel()
	first := newUser(t, newHost(t), "ann", ordinary).with("KELP_HOME=/tmp/net/kelp")
	first.reportOnFailure()
	u, err := newHost(t).Admit(first.User)
	check(t, err)
	second := terminal{u, t}.with("KELP_HOME=/tmp/net/kelp")
	first.run("mkdir export")
	first.mountWithFUSE("export", "/tmp/net")
	second.mountWithFUSE("export", "/tmp/net")

	first.run(upCommand)
	running := "running on the host " + first.Host.Name
	second.prints("kelp status", running)
	for _, command := range []string{"up", "down", "delete --yes"} {
		second.fails("kelp "+command, running)
	}
	first.run("kubectl create configmap kept")

	// Nothing shows the other host that this was a crash.
	first.killEverything()
	second.fails("kelp up", running, "run kelp down there", "remove /tmp/net/kelp/clusters/kelp/nodes/kelp/host")
	first.eventually("kelp down; test ! -L /tmp/net/kelp/clusters/kelp/nodes/kelp/host")
	second.run(upCommand)
	second.run("kubectl get configmap kept; kelp delete --yes")
}
