//go:build e2e

package e2e

import (
	"testing"

	"kelp/test/testhost"
)

func TestUnderRootlessKit(t *testing.T) {
	t.Parallel()
	s := newUser(t, newHost(t), "ann", testhost.UserOptions{})
	s.reportOnFailure()
	s.fetchToolbox()
	up := s.start("exec rootlesskit --net=host --pidns --copy-up=/run " + upCommand + " --foreground")
	up.await("is up in")
	s.servesAPod("kelp")
	s.prints("kelp status", "65536 subordinate")
	s.run("kelp down")
	if code := up.wait(); code != 0 {
		t.Errorf("exit %d:\n%s", code, up.output())
	}
}

// configurePodman suits it to a host with no systemd and no FUSE.
func (s terminal) configurePodman() {
	s.t.Helper()
	s.write(".config/containers/containers.conf", "[engine]\ncgroup_manager = \"cgroupfs\"\nevents_logger = \"none\"\nruntime = \"crun\"\n")
	s.write(".config/containers/storage.conf", "[storage]\ndriver = \"vfs\"\n")
}

// The example's image runs a cluster in Podman, and in a pod of another cluster.
func TestTheNodeImage(t *testing.T) {
	t.Parallel()
	s := newUser(t, newHost(t), "ann", testhost.UserOptions{SubIDs: 2 * 65536})
	s.reportOnFailure()
	s.fetchToolbox()
	check(t, s.CopyFile("../../examples/nested/Containerfile", "Containerfile"))
	check(t, s.CopyFile("../../examples/nested/pod.yaml", "pod.yaml"))
	s.configurePodman()
	// crun refuses a host that mounts both versions of cgroups.
	admin(s).run("! mountpoint -q /sys/fs/cgroup/unified || umount /sys/fs/cgroup/unified")
	s.run("podman build --network none -t kelp-node:1 -f Containerfile bin")

	s.step("in Podman", func(s terminal) {
		const run = "podman run --network none --cgroups disabled "
		s.fails(run+"--rm --security-opt unmask=ALL kelp-node:1", "sethostname", "seccomp=unconfined")
		s.run(run + "--detach --name node --security-opt unmask=ALL --security-opt seccomp=unconfined kelp-node:1")
		defer s.try("podman rm --force --volumes --time 0 node")
		s.eventually("podman logs node 2>&1", "is up in")
		s.servesAPod("podman exec -i node kelp")
	})

	s.step("in a pod", func(s terminal) {
		s.run(upCommand)
		s.run("podman save kelp-node:1 | kelp image load -; kubectl apply -f pod.yaml")
		s.await("--for=condition=Ready pod/inner")
		s.eventually("kubectl logs inner", "is up in")
		s.servesAPod("kubectl exec -i inner -- kelp")
		// The inner cluster has stepped aside from the outer one's ranges.
		s.prints("kubectl exec inner -- kelp status", "65535 subordinate", "Pods:        10.128.0.0/16")
	})
}
