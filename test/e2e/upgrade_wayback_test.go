//go:build e2e

package e2e

import (
	"fmt"
	"testing"
)

func TestUpgradeLeavesAWayBack(t *testing.T) {
	needRelease(t)
	s := newCluster(t, onRelease(clusterSpec{config: "nodes: 2\nuserNamespaces: {idsPerPod: 2048}\n"}))
	const kubernetes = "kelp version | grep -i kubernetes"
	old := s.run(kubernetes)
	s.keepNote("kelp")
	s.keepNote("kelp-2")
	s.run("kelp shell -- sh -c 'echo start >/data/holes; truncate -s 20M /data/holes'; kubectl create secret generic door --from-literal word=sesame; kelp down")

	check(t, s.Install(kelpBinary, "kelp"))
	if s.run(kubernetes) == old {
		t.Skip("both have the same Kubernetes, so there is no upgrade")
	}
	s.prints(upCommand+" 2>&1", "the way back to Kubernetes")
	s.awaitNote("kelp-2")
	s.run("kubectl delete secret door; kelp delete --yes")

	check(t, s.Install(*released, "kelp"))
	s.run(fmt.Sprintf("kelp snapshot restore --timeout %v --config kelp.yaml %s/snapshots/kelp/kelp-before-*", patience, stateDir))
	s.equals("kubectl get secret door -o jsonpath={.data.word} | base64 -d", "sesame")
	s.awaitNote("kelp")
	s.equals("kelp shell -- sh -c 'stat -c %s /data/holes; cd /var/saved-*/kelp-2/var/lib/kelp/volumes/pvc-*; cat note; stat -c %u:%g note'", "20971520\nkelp-2\n999:33")
}
