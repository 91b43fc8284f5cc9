//go:build e2e

package e2e

import (
	"flag"
	"os"
	"path/filepath"
	"testing"
)

var clusterAPI = flag.String("cluster-api", "", "the `folder` that examples/cluster-api/build.sh filled")

// These are the steps of the guide.
func TestClusterAPI(t *testing.T) {
	if *clusterAPI == "" {
		t.Skip("make test-cluster-api builds the controller and runs this")
	}
	t.Parallel()
	s := newCluster(t, clusterSpec{})
	check(t, os.CopyFS(s.Path("built"), os.DirFS(*clusterAPI)))
	check(t, os.CopyFS(s.Path("example"), os.DirFS(filepath.Join("..", "..", "examples", "cluster-api"))))
	s.run("cp -r built capi; example/install.sh capi; kubectl apply -f example/provider.yaml")
	// The webhooks' Service may lag behind their pod.
	s.eventually("kubectl apply -f example/cluster.yaml")

	s.await("--for=jsonpath={.status.phase}=Provisioned cluster/first")
	s.equals("kubectl get cluster first -o jsonpath='{.spec.controlPlaneEndpoint.host} {.metadata.finalizers[0]}'", "first.example cluster.cluster.x-k8s.io")
	s.equals("kubectl get manualcluster first -o jsonpath={.metadata.ownerReferences[0].kind}", "Cluster")
	// The conversion webhook, and the validating one.
	s.equals("kubectl get clusters.v1beta1.cluster.x-k8s.io first -o jsonpath={.status.infrastructureReady}", "true")
	s.fails(`kubectl patch cluster first --type merge -p '{"spec": {"clusterNetwork": {"pods": {"cidrBlocks": ["none"]}}}}'`, "invalid CIDR address")

	// Its webhooks fail closed, and must not keep the cluster from starting.
	s.run("kelp down; " + upCommand)
	s.eventually("kubectl delete cluster first --wait=false")
	s.await("--for=delete cluster/first manualcluster/first")
}
