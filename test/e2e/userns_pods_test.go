//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"kelp/test/testhost"
)

const ownUsersCount = 50

func TestPodUserNamespaces(t *testing.T) {
	t.Parallel()
	s := newCluster(t, clusterSpec{
		user:    testhost.UserOptions{SubIDs: (ownUsersCount + 1) * 65536},
		flags:   "--mount ~/share:/mnt/share",
		prepare: func(s terminal) { s.run("mkdir -p share/volume; echo mine >share/volume/file") },
	})
	s.prints("kelp doctor", "0 used, 50 free, of 65536 IDs each")
	s.step("volumes", checkVolumesOfOwnUsers)
	s.step("refusals", checkRefusalsOfOwnUsers)
	s.step("host network and unmasked proc", func(s terminal) {
		s.startPodSpec("open", `hostUsers: false
hostNetwork: true
containers: [{name: c, image: registry.test/toolbox:1, securityContext: {procMount: Unmasked}}]`)
		s.equals("kubectl exec open -- readlink /proc/self/ns/net", s.run("kelp shell -- readlink /proc/self/ns/net"))
		s.equals("kubectl exec open -- awk '{print $1, $3}' /proc/self/uid_map", "0 65536")
		s.run("kubectl exec open -- unshare -Urmpf --mount-proc true")
		s.run("kubectl delete pod open")
	})

	var before map[string]testhost.IDRange
	s.step("fifty at once, beside an ordinary pod", func(s terminal) {
		names := []string{markedPod("ordinary", true)}
		for i := range ownUsersCount {
			names = append(names, markedPod(fmt.Sprint("own", i), false))
		}
		s.apply(strings.Join(names, "---\n"))
		// The runtime is killed while it starts them.
		s.eventually("kubectl get pods --field-selector status.phase=Running", "own")
		check(s.t, s.Host.Signal(s.component("containerd").PID, syscall.SIGKILL))
		before = s.awaitBlocks(ownUsersCount)
		s.awaitBlockCount(ownUsersCount, 0)
	})
	s.step("blocks outlive every process", func(s terminal) {
		for _, p := range s.processes() {
			if err := s.Host.Signal(p.PID, syscall.SIGKILL); !errors.Is(err, os.ErrProcessDone) {
				check(s.t, err)
			}
		}
		s.awaitNoProcess()
		s.run(upCommand)
		if after := s.awaitBlocks(ownUsersCount); !maps.Equal(before, after) {
			s.t.Fatalf("the blocks were %v\nand are %v", before, after)
		}
	})
	s.step("a full pool recovers", func(s terminal) {
		s.apply(markedPod("late", false))
		s.awaitEvent("late", "all 50 blocks of 65536 IDs are in use", "/etc/subuid")
		s.run("kubectl delete pod own7")
		s.await("--for=condition=Ready pod/late")
		if got := s.awaitBlocks(ownUsersCount)["late"]; got != before["own7"] {
			s.t.Fatalf("the new pod has %v, and the deleted one had %v", got, before["own7"])
		}
		s.run("kubectl delete pod late own8")
		s.awaitBlockCount(ownUsersCount-2, 2)
	})
}

func TestPodUserNamespacesOnTheUsualGrant(t *testing.T) {
	t.Parallel()
	s := newCluster(t, clusterSpec{})
	s.step("a full block is refused", func(s terminal) {
		s.apply(markedPod("own", false))
		s.awaitEvent("own", "65536 subordinate IDs leave no room", fmt.Sprintf("the line ann:%d:", s.FirstSubID+s.SubIDs), "userNamespaces.idsPerPod")
		s.equals("kubectl get pod own -o jsonpath={.status.phase}", "Pending")
		s.awaitBlockCount(0, 0)
	})
	// Without ID-mapped mounts, this is also how older kernels do it.
	s.step("small blocks fit", func(s terminal) {
		s.run("echo 'userNamespaces: {idsPerPod: 2048, disableIDMappedMounts: true}' >>kelp.yaml; kelp down; " + upCommand + " --config kelp.yaml")
		if block := s.awaitBlocks(1)["own"]; block.Count != 2047 {
			s.t.Fatalf("the pod has %+v", block)
		}
		s.startPodSpec("nobody", `hostUsers: false
securityContext: {runAsUser: 65534, runAsGroup: 65534}
containers: [{name: c, image: registry.test/toolbox:1}]`)
		s.equals("kubectl exec nobody -- sh -c 'touch /tmp/f; stat -c %u:%g /tmp/f /bin/busybox; id -un'", "65534:65534\n0:0\nnobody")
		s.run("kubectl delete pod own nobody")
	})
	s.step("volumes", checkVolumesOfOwnUsers)
}

// markedPod is a pod whose process has the pod's name as its last argument.
func markedPod(name string, hostUsers bool) string {
	return fmt.Sprintf(`apiVersion: v1
kind: Pod
metadata: {name: %s}
spec:
  hostUsers: %t
  automountServiceAccountToken: false
  containers: [{name: c, image: registry.test/toolbox:1, command: [sh, -c, "trap exit TERM; sleep 86400 & wait", marked, %[1]s]}]
`, name, hostUsers)
}

// awaitBlocks waits until count marked pods run with IDs of their own, and
// returns their blocks as the host sees them, checked against each other.
func (s terminal) awaitBlocks(count int) map[string]testhost.IDRange {
	s.t.Helper()
	blocks := map[string]testhost.IDRange{}
	waitFor(s.t, func() error {
		clear(blocks)
		for _, p := range s.processes() {
			if len(p.Args) != 5 || p.Args[3] != "marked" {
				continue
			}
			if name := p.Args[4]; name != "ordinary" {
				blocks[name] = p.UIDMap[0]
			} else if p.UIDs[0] != s.UID {
				s.t.Fatalf("the ordinary pod is %v", p)
			}
		}
		if len(blocks) != count {
			return fmt.Errorf("%d of %d pods run: %v", len(blocks), count, slices.Sorted(maps.Keys(blocks)))
		}
		return nil
	})
	for name, b := range blocks {
		// The node's ID 1 is the first subordinate ID.
		if b.Inside != 0 || !s.Owns(b.Outside) || !s.Owns(b.Outside+b.Count-1) || b.Outside+1 < s.FirstSubID+b.Count {
			s.t.Fatalf("%s has %+v, which is not above the node's first block in %d:%d", name, b, s.FirstSubID, s.SubIDs)
		}
		for other, o := range blocks {
			if name != other && b.Outside < o.Outside+o.Count && o.Outside < b.Outside+b.Count {
				s.t.Fatalf("%s has %+v, and %s has %+v", name, b, other, o)
			}
		}
	}
	return blocks
}

func (s terminal) awaitBlockCount(used, free int) {
	s.t.Helper()
	waitFor(s.t, func() error {
		var status struct{ IDBlocks *struct{ Used, Free int } }
		s.decode("kelp status -o json || true", &status)
		if b := status.IDBlocks; b == nil || b.Used != used || b.Free != free {
			return fmt.Errorf("kelp status has the blocks %+v, want %d used and %d free", b, used, free)
		}
		return nil
	})
}
