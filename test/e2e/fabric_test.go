//go:build e2e

package e2e

import (
	"fmt"
	"testing"

	"kelp/test/images"
)

const lendFabric = "devices: [{path: /dev/infiniband}]\n"

// newFabricCluster has stand-ins for a fabric's devices, and a soft limit of locked memory below the hard one.
func newFabricCluster(t *testing.T) terminal {
	t.Helper()
	h := newHost(t)
	check(t, h.OfferFabric(t.Context()))
	s := newUser(t, h, "ann", ordinary)
	s.reportOnFailure()
	clusterSpec{config: "devices: [{path: /dev/infiniband/umad0}]\n"}.configure(s)
	s.fails("kelp up --config kelp.yaml", "devices[0]", "you may not open /dev/infiniband/umad0")
	clusterSpec{config: lendFabric}.configure(s)
	s.prints("ulimit -l 2048; ulimit -Sl 64; "+upCommand+" --config kelp.yaml 2>&1", "may not open: umad0", "lock only 2048 KiB")
	return s
}

func fabricPod(image string, units int, more string) string {
	return fmt.Sprintf("containers: [{name: main, image: %s, resources: {limits: {kelp/infiniband: %d}}}]\n%s", image, units, more)
}

func TestPlainDevices(t *testing.T) {
	t.Parallel()
	s := newFabricCluster(t)
	const toolbox = "registry.test/toolbox:1"
	s.createPod("root", fabricPod(toolbox, 1, ""))
	s.createPod("user", fabricPod(toolbox, 2, "securityContext: {runAsUser: 1000}"))
	s.createPod("isolated", fabricPod(toolbox, 1, "hostUsers: false"))
	s.createPod("without", fabricPod(toolbox, 0, ""))
	s.await("--for=condition=Ready pods --all")
	for _, pod := range []string{"root", "user", "isolated"} {
		s.equals("kubectl exec "+pod+" -- sh -ec 'cd /dev/infiniband; echo *; echo >rdma_cm; head -c 7 uverbs0 | wc -c; ulimit -l'", "rdma_cm uverbs0\n7\n2048")
	}
	s.equals("kubectl exec without -- sh -ec 'test ! -e /dev/infiniband; ulimit -l'", "2048")
}

// fakeSysfs describes one software RoCE adapter, for a kernel that has no RDMA.
const fakeSysfs = `mkdir -p /tmp/sys/class/infiniband/rxe0 /tmp/sys/class/infiniband_verbs/uverbs0; cd /tmp/sys/class
	echo 6 >infiniband_verbs/abi_version; echo '1: CA' >infiniband/rxe0/node_type; echo 0000:0000:0000:0001 >infiniband/rxe0/node_guid
	cd infiniband_verbs/uverbs0; echo rxe0 >ibdev; echo 2 >abi_version; echo 1:5 >dev
	SYSFS_PATH=/tmp/sys ibv_devices | grep -c rxe0 || true`

func TestExampleMPIFindsALentAdapter(t *testing.T) {
	skipUnlessExamples(t, "test-mpi")
	s := newFabricCluster(t).with("SCRIPT=" + fakeSysfs)
	archive, err := images.MPI.Archive(t.Context(), images.OCIArchive, "localhost/mpi:1")
	check(t, err)
	check(t, s.CopyFile(archive, "mpi.tar"))
	s.run("kelp image load mpi.tar")
	for units, pod := range []string{"without", "with"} {
		s.startPodSpec(pod, fabricPod("localhost/mpi:1", units, ""))
		s.equals("kubectl exec "+pod+` -- sh -ec "$SCRIPT"`, fmt.Sprint(units))
	}
}
