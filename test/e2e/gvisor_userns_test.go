//go:build e2e

package e2e

import (
	"maps"
	"slices"
	"syscall"
	"testing"

	"kelp/test/testhost"
)

// keeper is a pod that needs the right owners in its image and in each volume.
const keeper = `securityContext: {fsGroup: 2000}
containers:
- name: main
  image: registry.test/toolbox:1
  volumeMounts: [{name: scratch, mountPath: /scratch}, {name: secret, mountPath: /secret}]
volumes: [{name: scratch, emptyDir: {}}, {name: secret, secret: {secretName: key, defaultMode: 0400}}]`

// mountsOfTheUser is a pod with single files of the user's as mounts, and a folder.
const mountsOfTheUser = `containers:
- name: main
  image: registry.test/toolbox:1
  volumeMounts:
  - {name: file, mountPath: /file}
  - {name: folder, mountPath: /part, subPath: file}
  - {name: folder, mountPath: /open, subPath: open}
  - {name: folder, mountPath: /closed, subPath: closed}
volumes: [{name: file, hostPath: {path: /mnt/file}}, {name: folder, hostPath: {path: /mnt/folder}}]`

func TestGVisorUserNamespaces(t *testing.T) {
	t.Parallel()
	const block = 65536
	s := newCluster(t, clusterSpec{
		user:   testhost.UserOptions{SubIDs: 6 * block},
		config: "gvisor:\n  userNamespaceAnnotation: {enabled: true, poolSize: 3}\n",
		flags:  "--mount ~/file:/mnt/file --mount ~/folder:/mnt/folder",
		prepare: func(s terminal) {
			s.run("mkdir folder; echo public >folder/open; umask 077; echo private | tee file folder/file; mkdir folder/closed")
		},
	})
	s.run("kubectl create secret generic key --from-literal key=hidden")
	// roots checks that no two of the pods share a block, and that none has the node's.
	roots := func(s terminal, pods ...string) map[string]uint32 {
		s.t.Helper()
		all := map[string]uint32{}
		for _, pod := range pods {
			all[pod] = s.sandboxRoot(pod)
		}
		all["node"] = 0
		if starts := slices.Compact(slices.Sorted(maps.Values(all))); len(starts) != len(all) || slices.ContainsFunc(starts, func(id uint32) bool { return id%block != 0 }) {
			s.t.Fatalf("the blocks are not apart: %v", all)
		}
		return all
	}
	owners := func(s terminal, pods ...string) {
		s.t.Helper()
		for _, pod := range pods {
			s.equals("kubectl exec "+pod+" -- stat -Lc %u:%g /root /bin/busybox /etc/hosts /secret/key /scratch/mine", "0:0\n0:0\n0:0\n0:2000\n33:33")
			s.equals("kubectl exec "+pod+" -- sh -c 'touch /root/new && cat /secret/key'", "hidden")
		}
	}

	s.step("the user's private files stay closed at the top of a mount", func(s terminal) {
		s.apply(gvisorPod{"mounts", "true", mountsOfTheUser}.String())
		s.await("--for=condition=Ready pod/mounts")
		s.equals("kubectl exec mounts -- cat /open", "public")
		for _, script := range []string{"cat /file", "echo more >>/file", "cat /part", "ls /closed", "echo more >>/open"} {
			s.fails("kubectl exec mounts -- sh -c '"+script+"'", "Permission denied")
		}
		s.run("kubectl delete pod mounts")
		s.awaitBlockCount(0, 5)
	})
	// The pool is the node's first three blocks. The pods with hostUsers: false take two of them.
	s.step("both kinds, side by side", func(s terminal) {
		s.apply(gvisorPod{"both", "true", "hostUsers: false\n" + keeper}.String() + gvisorPod{"field", "", "hostUsers: false\n" + keeper}.String())
		s.await("--for=condition=Ready pod/both pod/field")
		s.apply(gvisorPod{"asks", "true", keeper}.String() + gvisorPod{"almost", "True", idleContainer}.String())
		s.await("--for=condition=Ready pod/asks pod/almost")
		roots(s, "both", "field", "asks")
		if root := s.sandboxRoot("almost"); root != 0 {
			s.t.Errorf(`the value "True" gave the ID %d`, root)
		}
		for _, pod := range []string{"both", "field", "asks"} {
			s.run("kubectl exec " + pod + " -- sh -c 'touch /scratch/mine && chown 33:33 /scratch/mine'")
		}
		owners(s, "both", "field", "asks")
	})
	s.step("a full pool recovers", func(s terminal) {
		s.apply(gvisorPod{"waits", "true", keeper}.String())
		s.awaitEvent("waits", annotation, "the pool is exhausted: all 3 slots", "poolSize")
		// Beyond the pool there is still room for a pod that runc runs.
		s.startPodSpec("runc", "hostUsers: false\n"+idleContainer)
		freed := s.sandboxRoot("asks")
		s.run("kubectl delete pod asks")
		s.await("--for=condition=Ready pod/waits")
		if got := roots(s, "both", "field", "waits")["waits"]; got != freed {
			s.t.Errorf("the pod has the IDs from %d, want those from %d", got, freed)
		}
		s.run("kubectl exec waits -- sh -c 'touch /scratch/mine && chown 33:33 /scratch/mine'")
	})
	s.step("containerd is killed", func(s terminal) {
		before, old := roots(s, "both", "field", "waits"), s.component("containerd")
		check(s.t, s.Host.Signal(old.PID, syscall.SIGKILL))
		s.eventually("kubectl exec waits -- true")
		if after := roots(s, "both", "field", "waits"); !maps.Equal(before, after) {
			s.t.Errorf("the blocks were %v, and are %v", before, after)
		}
		s.equals("kubectl get pods both field waits -o jsonpath={..restartCount}", "0 0 0")
	})
	s.step("the node is killed, and the slot moves", func(s terminal) {
		before := roots(s, "both", "field", "waits")
		s.run("kubectl delete pod runc almost")
		for _, p := range s.processes() {
			_ = s.Host.Signal(p.PID, syscall.SIGKILL) // It may have gone with another.
		}
		s.awaitNoProcess()
		s.run(`sed -i 's/poolSize: 3/poolSize: 1, uidBase: 327680, gidBase: 262144/' kelp.yaml`)
		s.run(upCommand + " --config kelp.yaml")
		s.eventually("for pod in both field waits; do kubectl exec $pod -- true; done")
		before["waits"] = 5 * block
		if after := roots(s, "both", "field", "waits"); !maps.Equal(before, after) {
			s.t.Errorf("the blocks are %v, want %v", after, before)
		}
		owners(s, "both", "field", "waits")
	})
}
