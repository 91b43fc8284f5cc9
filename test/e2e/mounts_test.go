//go:build e2e

package e2e

import (
	"syscall"
	"testing"
)

// One mount must not undo what kelp promises of another, nor a user's own
// objects keep a cluster from starting.
func TestMountsThatOverlapAndAClusterLeftInDisorder(t *testing.T) {
	t.Parallel()
	s := newCluster(t, clusterSpec{
		flags: "--mount ~/project:/p --mount ~/project/sub/locked:/locked:ro --mount ~/project/data:/d --mount /run/other:/other:ro",
		prepare: func(s terminal) {
			s.run("mkdir -p project/sub/locked project/data; echo mine >note")
			// A second path to the home, as /home often is to a larger disk.
			admin(s).run(`mkdir -p /run/other/home; mount --bind "$1" /run/other/home`, s.Home)
		},
	})
	s.run("kelp shell -- touch /p/file")
	staged := s.run("kelp shell -- sh -c 'ls -d /kelp/mounts/*/sub/locked'")
	for _, command := range []string{"touch /p/sub/locked/file", "touch " + staged + "/file"} {
		s.fails("kelp shell -- "+command, "Read-only")
	}
	s.fails("kelp shell -- mv /p/sub /p/moved", "busy")
	s.equals("kelp shell -- sh -c 'cat /other/home/note; ls -A /other/home/.local/share/kelp'", "mine")

	s.step("a command that reads no input ends with its client", func(s terminal) {
		client := s.start("yes | kelp shell -- sh -c 'echo running; exec sleep 4321'")
		client.await("running")
		s.eventually("kelp shell -- ps", "sleep 4321")
		check(s.t, client.SignalGroup(syscall.SIGINT))
		s.eventually(`processes=$(kelp shell -- ps); [[ $processes != *"sleep 4321"* ]]`)
	})

	s.run("rmdir project/data; ln -s .. project/data") // As a pod could, through /p.
	s.run("kubectl cordon kelp; kubectl delete storageclass local")
	s.apply(`apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: gone}
webhooks:
- name: gone.example.com
  clientConfig: {service: {namespace: default, name: gone}}
  rules: [{apiGroups: [storage.k8s.io], apiVersions: [v1], resources: [storageclasses], operations: [CREATE]}]
  admissionReviewVersions: [v1]
  sideEffects: None`)
	s.run("kelp down")
	s.fails("kelp up", "goes through the link", "project/data", "--unmount /d")
	s.prints(upCommand+" --unmount /d 2>&1", "gave up waiting for the built-in objects", "gone.example.com", "node.kubernetes.io/unschedulable")
}
