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

	"kelp/test/images"
	"kelp/test/testhost"
)

const ownUsersCount = 50

func TestPodUserNamespaces(t *testing.T) {
	t.Parallel()
	s := newCluster(t, clusterSpec{
		user:  testhost.UserOptions{SubIDs: (ownUsersCount + 1) * 65536},
		flags: "--mount ~/share:/mnt/share",
		prepare: func(s terminal) {
			s.run("mkdir -p share/volume; echo mine >share/volume/file; install -m 600 /dev/null share/volume/private")
		},
	})
	s.prints("kelp doctor", "0 used, 50 free, of 65536 IDs each")
	s.step("volumes", checkVolumesOfOwnUsers)
	s.step("the user's mounts, and refusals", checkRefusalsOfOwnUsers)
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
	// Its IDs are no popular ones, and one of them is in the first block.
	odd := images.Toolbox
	odd.Name, odd.Config.User = "odd-owners:1", "4321"
	odd.Layers = append(slices.Clip(odd.Layers), images.Layer{Files: []images.File{{Path: "/app/", Owner: 4321, Mode: 0o700}, {Path: "/other", Owner: 12345}}})
	check(t, reg.Push(t.Context(), odd))
	s := newCluster(t, clusterSpec{})
	s.prints("kelp doctor", "0 used, 25 free, of 2048 IDs each")
	s.step("an image that is pulled after the sandbox is made", func(s terminal) {
		s.startPodSpec("odd", "hostUsers: false\nrestartPolicy: Never\nvolumes: [{name: v, emptyDir: {}}]\n"+
			"containers: [{name: c, image: registry.test/odd-owners:1, volumeMounts: [{name: v, mountPath: /v}]}]")
		s.equals("kubectl exec odd -- sh -c 'touch /app/f /v/f; stat -c %u:%g /app/f /other /v /v/f /etc/hosts' | xargs", "4321:0 12345:12345 0:0 4321:0 0:0")
		s.run("kubectl delete pod odd")
	})
	s.step("twenty at once", func(s terminal) {
		users := []string{"0", "1001", "10001", "65532", "50000"}
		var pods []string
		for i := range 20 {
			pods = append(pods, markedPod(fmt.Sprint("own", i), false)+fmt.Sprintf("  securityContext: {runAsUser: %s, runAsGroup: %[1]s}\n", users[i%len(users)]))
		}
		s.apply(strings.Join(pods, "---\n"))
		for name, block := range s.awaitBlocks(20) {
			if root := block.Outside - s.FirstSubID + 1; root < 12288 || root >= 65532 {
				s.t.Errorf("the root of %s is the node's ID %d", name, root)
			}
		}
		s.await("--for=condition=Ready pod --all")
		for i, user := range users {
			s.equals(fmt.Sprintf("kubectl exec own%d -- sh -c 'touch /tmp/f; stat -c %%u:%%g /tmp/f /bin/busybox'", i), user+":"+user+"\n0:0")
		}
		s.run("kubectl delete pod --all")
	})
	// Without ID-mapped mounts, this is also how older kernels do it.
	s.step("on copies of the images", func(s terminal) {
		s.run("echo 'userNamespaces: {disableIDMappedMounts: true}' >>kelp.yaml; kelp down; " + upCommand + " --config kelp.yaml")
		s.startPodSpec("nobody", `hostUsers: false
securityContext: {runAsUser: 65534, runAsGroup: 65534}
containers: [{name: c, image: registry.test/toolbox:1}]`)
		s.equals("kubectl exec nobody -- sh -c 'touch /tmp/f; stat -c %u:%g /tmp/f /bin/busybox; id -un'", "65534:65534\n0:0\nnobody")
		s.run("kubectl delete pod nobody")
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
		s.decode("kelp status -o json", &status)
		if b := status.IDBlocks; b == nil || b.Used != used || b.Free != free {
			return fmt.Errorf("kelp status has the blocks %+v, want %d used and %d free", b, used, free)
		}
		return nil
	})
}
