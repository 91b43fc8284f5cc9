//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	"kelp/test/testhost"
)

// counter is a pod that never stops writing to its claim.
const counter = `apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: %[1]s}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}
---
apiVersion: v1
kind: Pod
metadata: {name: %[1]s}
spec:
  hostUsers: %[2]t
  securityContext: {runAsUser: 999, runAsGroup: 33}
  containers:
  - name: c
    image: registry.test/toolbox:1
    command: [sh, -c, "trap exit TERM; umask 077; while sleep 0.1; do echo >>/claim/a; done"]
    volumeMounts: [{name: claim, mountPath: /claim}, {name: door, mountPath: /door}]
  volumes: [{name: claim, persistentVolumeClaim: {claimName: %[1]s}}, {name: door, secret: {secretName: door}}]
`

func TestSnapshot(t *testing.T) {
	t.Parallel()
	ann := newCluster(t, clusterSpec{
		config:  "userNamespaces: {idsPerPod: 2048}",
		flags:   "--mount ~/project:/mnt/project",
		prepare: func(s terminal) { s.write("project/work", "the user's own") },
	})
	ann.run(`kubectl create secret generic door --from-literal word=sesame
		kubectl create --validate=false -f - <<<'{apiVersion: v1, kind: Node, metadata: {name: second}}'
		kelp shell -- sh -c 'echo by hand >/data/file; chown 65534:7 /data/file; head -c 20000000 /dev/zero >/data/zeros'`)
	ann.apply(fmt.Sprintf(counter, "plain", true))
	ann.apply(fmt.Sprintf(counter, "mapped", false))
	for _, pod := range []string{"plain", "mapped"} {
		ann.eventually("kubectl exec " + pod + " -- sh -c 'test -s /claim/a && cat /door/word >/claim/mine && chmod 600 /claim/mine'")
	}
	const objects = "kubectl get node/kelp secret/door pod/plain pvc/plain pvc/mapped service/kubernetes -o jsonpath={.items[*].metadata.uid}"
	uids, token := ann.run(objects), ann.run("kubectl create token default")

	ann.step("save", func(s terminal) {
		said := s.run("umask 0; kelp snapshot save --volumes full.kelp 2>&1")
		if !strings.Contains(said, "no volumes of second") || strings.Contains(said, "changed") {
			s.t.Errorf("want a note on the other node, and none on changes:\n%s", said)
		}
		s.prints("kelp snapshot save objects.kelp 2>&1", "claims (2) are not in the snapshot")
		s.equals("stat -c %a full.kelp", "600")
		s.equals("tar -tf full.kelp | grep -c 'project/work' || true; tar -tf objects.kelp | grep -c mine || true", "0\n0")
		lines := s.run("kubectl exec plain -- wc -l /claim/a")
		s.eventually(fmt.Sprintf(`[ "$(kubectl exec plain -- wc -l /claim/a)" != %q ]`, lines))

		s.fails("kelp snapshot save project", "not a regular file")
		s.fails("kelp snapshot save "+stateDir+"/here", "state folder")
		s.fails("kelp snapshot restore full.kelp", `cluster "kelp" exists`, "nothing was changed")
		s.run("kelp down")
		s.fails("kelp snapshot save full.kelp", "kelp up")
	})

	// heir is another user on another host, who has ann's snapshot.
	heir := func(t *testing.T, options testhost.UserOptions) terminal {
		s := newUser(t, newHost(t), "bob", options)
		s.reportOnFailure()
		for _, file := range []string{"full.kelp", "kelp.yaml", "ca.crt"} {
			check(t, s.CopyFile(ann.Path(file), file))
		}
		return s
	}
	restore := fmt.Sprintf("kelp snapshot restore --timeout %v --config kelp.yaml full.kelp 2>&1", patience)
	const read = " -- sh -c 'cat /claim/mine /door/word; echo; stat -c \"%u:%g %a\" /claim/mine'"

	t.Run("bad files change nothing", func(t *testing.T) {
		s := heir(t, testhost.UserOptions{SubIDs: 2000})
		s.run(`head -c -1 full.kelp >cut; cp full.kelp flipped
			printf XXXXXXXX | dd of=flipped bs=1 seek=$(($(stat -c %s full.kelp) / 2)) conv=notrunc
			tar -xf full.kelp snapshot.json
			tar --zstd -cPf escaping --transform 's,^ca,../../../ca,' snapshot.json ca.crt`)
		for file, cause := range map[string]string{"cut": "truncated", "flipped": "", "escaping": "may lead out", "ca.crt": "not a kelp snapshot", "bin": "not a regular file"} {
			s.fails("kelp snapshot restore "+file, "cannot restore "+file, cause)
		}
		s.fails("kelp snapshot restore --config missing.yaml full.kelp", "missing.yaml")
		s.run("test ! -e .local -a ! -e .kube")
		s.fails("kelp snapshot restore full.kelp", "UID 65534", "/etc/subuid")
		s.equals("find .local -type f", "")
	})

	t.Run("another user", func(t *testing.T) {
		s := heir(t, ordinary)
		s.prints(restore, "without second")
		s.equals(objects, uids)
		s.equals("kelp status -o json | jq .mounts", "null")
		s.equals("kubectl get nodes -o name", "node/kelp")
		for _, pod := range []string{"plain", "mapped"} {
			s.eventually("kubectl exec "+pod+read, "sesamesesame\n999:33 600")
		}
		s.equals("kelp shell -- stat -c %u:%g /data/file", "65534:7")
		s.equals("stat -c %u "+stateDir+"/clusters/kelp/nodes/kelp/data/lib/kelp/root/data/file", fmt.Sprint(s.FirstSubID+65533))
		s.prints(fmt.Sprintf("kubectl create --validate=false -o jsonpath={.status.user.username} -f - <<<'"+
			"{apiVersion: authentication.k8s.io/v1, kind: TokenReview, spec: {token: %s}}'", token), "system:serviceaccount:default:default")
		s.run("kelp delete --yes")
		s.equals("find .local -type f -size +0; kubectl config get-contexts -o name", "")
	})

	t.Run("a single ID and another name", func(t *testing.T) {
		s := heir(t, testhost.UserOptions{SubIDs: testhost.NoSubIDs}).with("KELP_CLUSTER=copy")
		s.prints(restore, "files are yours", "keeps the name kelp", "kelp-copy")
		s.equals(objects, uids)
		s.eventually("kubectl exec plain"+read, "sesamesesame\n999:33 600")
	})
}
