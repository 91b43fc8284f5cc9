//go:build e2e

package e2e

import (
	"flag"
	"testing"
)

// The fixture is a cluster's folder as the first release left it, less its
// images, pods' folders and logs. It must never be made anew.
func TestStateFormat1Opens(t *testing.T) {
	t.Parallel()
	s := newCluster(t, clusterSpec{prepare: func(s terminal) {
		check(s.t, s.CopyFile("testdata/state-format1.tar.zst", "state.tar.zst"))
		// Only whose it is changes.
		s.run(`mkdir -p $1/clusters; cd $1/clusters; tar -xpf ~/state.tar.zst
			record=$(jq --argjson uid $(id -u) --argjson gid $(id -g) --argjson first $(grep ^$USER: /etc/subuid | cut -d: -f2) \
				'.node.ids |= (.uids[0].start = $uid | .gids[0].start = $gid | .[][1].start = $first)' kelp/cluster.json)
			echo "$record" >kelp/cluster.json`, stateDir)
	}})
	s.equals("kubectl get node/kelp secret/door pvc/notes deployment/reader service/reader -o jsonpath={.items[*].metadata.uid}",
		"0853c569-4e00-4642-8715-d24755df80c5 95662835-2f3a-4f24-a466-6bc7053d8699 6c5939b0-6759-47a6-9224-cd78d3321c86 "+
			"6b8a7645-7bc9-4791-be6d-06599339acb7 ca7e8b60-5190-47f0-a6e2-5140c2131860")
	s.eventually("kubectl exec deployment/reader -- cat /notes/note /door/word", "remembered\nsesame")
	s.run("kubectl create service loadbalancer new --tcp 80")
	s.eventually("kubectl get service new -o jsonpath={..ingress..ip}", ".255.254")
	s.equals("jq .format "+stateDir+"/clusters/kelp/cluster.json", "1")
}

var released = flag.String("released", "", "the `file` of an earlier kelp, for TestUpgradeOfARunningCluster")

func TestUpgradeOfARunningCluster(t *testing.T) {
	if *released == "" {
		t.Skip("it needs an earlier kelp, given with -released")
	}
	t.Parallel()
	s := newCluster(t, clusterSpec{
		config:  "userNamespaces: {idsPerPod: 2048}\n",
		flags:   "--advertise-address 127.0.0.1",
		prepare: func(s terminal) { check(t, s.Install(*released, "kelp")) },
	})
	want := s.startUserPods()
	s.startNetPods("low", "high")
	s.netService("low", "low", 80, "type: LoadBalancer")
	s.netService("high", "high", 8080, "type: LoadBalancer")
	s.eventually("kubectl get service high -o jsonpath={..ingress..ip}", "127.0.0.1")
	s.run("kelp shell -- sh -c 'echo kept >/data/file'; kelp snapshot save --volumes old.kelp")

	check(t, s.Install(kelpBinary, "kelp"))
	s.prints("kelp status", "running", "an older kelp runs the cluster")
	s.prints(upCommand+" --publish-address 0.0.0.0 2>&1", "need a restart and are not in force: network.publishAddress")
	s.prints("kelp image list; kelp shell -- echo reached", "toolbox", "reached")
	s.run("kelp down")
	s.awaitNoProcess()
	s.run(upCommand)
	for i, witness := range witnesses {
		s.eventually(witness, want[i])
	}
	awaitAnswer(t, s, netLoopback, 8080, "high", anyClient)
	awaitAnswer(t, s, netLoopback, int(s.urlOf("low", 80).Port()), "low", anyClient)
	s.eventually(`kubectl exec low -- sh -c "nc $(kubectl get service high -o jsonpath={..ingress..ip}) 8080"`, "high 10.")
	s.equals("kelp shell -- cat /data/file; kelp status -o json | jq .healthy", "kept\ntrue")

	// The earlier kelp has kept this image's blobs in the node.
	s.run(`printf 'FROM localhost/toolbox:1\nRUN touch /new\n' | kelp build -t newer -f - $(mktemp -d); kelp image save -o saved.tar localhost/toolbox:1`)
	s.wantOutput("kelp", "newer", "ls /new", "/new")

	s.run("kelp delete --yes; kelp snapshot restore old.kelp --config kelp.yaml; kelp image load toolbox.tar")
	s.eventually("kubectl exec loaded -- sh -c 'stat -c %u:%g /notes/note; cat /notes/note'", "5:6\nremembered")
	s.equals("kelp shell -- cat /data/file", "kept")
}
