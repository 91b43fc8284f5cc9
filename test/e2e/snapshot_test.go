//go:build e2e

package e2e

import (
	"fmt"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"kelp/test/images"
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
    image: localhost/loaded:1
    command: [sh, -c, "trap exit TERM; umask 077; while sleep 0.1; do echo >>/claim/a; done"]
    volumeMounts: [{name: claim, mountPath: /claim}, {name: door, mountPath: /door}]
  volumes: [{name: claim, persistentVolumeClaim: {claimName: %[1]s}}, {name: door, secret: {secretName: door}}]
`

func TestSnapshot(t *testing.T) {
	t.Parallel()
	ann := newCluster(t, clusterSpec{
		flags:   "--mount ~/project:/mnt/project",
		prepare: func(s terminal) { s.write("project/work", "the user's own") },
	})
	ann.run(`kubectl create secret generic door --from-literal word=sesame
		kubectl create --validate=false -f - <<<'{apiVersion: v1, kind: Node, metadata: {name: second}}'
		kelp shell -- sh -c 'echo by hand >/data/file; chown 65534:7 /data/file; head -c 20000000 /dev/zero >/data/zeros'
		kelp shell -- sh -c 'mkdir /var/log/app; echo logged >/var/log/app/log; truncate -s 50G /data/holes; echo end >>/data/holes'`)
	archive, err := images.Toolbox.Archive(t.Context(), images.DockerArchive, "localhost/loaded:1")
	check(t, err)
	check(t, ann.CopyFile(archive, "loaded.tar"))
	ann.run("kelp image load loaded.tar")
	ann.apply(fmt.Sprintf(counter, "plain", true))
	ann.apply(fmt.Sprintf(counter, "mapped", false))
	for _, pod := range []string{"plain", "mapped"} {
		ann.eventually("kubectl exec " + pod + " -- sh -c 'test -s /claim/a && cat /door/word >/claim/mine && chmod 600 /claim/mine'")
	}
	const objects = "kubectl get node/kelp secret/door pod/plain pvc/plain pvc/mapped service/kubernetes -o jsonpath={.items[*].metadata.uid}"
	uids, token := ann.run(objects), ann.run("kubectl create token default")

	ann.step("save", func(s terminal) {
		said := s.run("umask 0; kelp snapshot save full.kelp 2>&1")
		if !strings.Contains(said, "no volumes of second") || strings.Contains(said, "changed") {
			s.t.Errorf("want a note on the other node, and none on changes:\n%s", said)
		}
		s.prints("kelp snapshot save --volumes=false --images=false objects.kelp 2>&1", "claims (2) are not in the snapshot", "images (1) are not")
		s.equals("stat -c %a full.kelp", "600")
		if full, objects := s.run("tar -tf full.kelp"), s.run("tar -tf objects.kelp"); !strings.Contains(full, "mine") || strings.Contains(full, "project/work") || strings.Contains(objects, "mine") || strings.Contains(objects, "images/") {
			s.t.Errorf("want the claim's file unless it is left out, and never the mount's:\n%s\nand without:\n%s", full, objects)
		}
		lines := s.run("kubectl exec plain -- wc -l /claim/a")
		s.eventually(fmt.Sprintf(`now=$(kubectl exec plain -- wc -l /claim/a); [ "$now" != %q ]`, lines))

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
		s.equals("kelp shell -- sh -c 'cat /var/log/app/log; stat -c %s /data/holes; tail -c 4 /data/holes'", "logged\n53687091204\nend")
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

func TestSnapshotOfSeveralNodes(t *testing.T) {
	t.Parallel()
	s := newCluster(t, clusterSpec{
		config: "network: {denyEgress: [192.0.2.0/24]}\napiServer: {flags: {audit-policy-file: /audit/policy.yaml, audit-log-path: /tmp/audit.log}}",
		flags:  "--nodes 2 --mount ~/audit:/audit:ro",
		prepare: func(s terminal) {
			s.write("audit/policy.yaml", "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules: [{level: None}]")
		},
	})
	s.saveImage(images.OCIArchive, "localhost/server:1", "server.tar")
	s.saveImage(images.DockerArchive, "localhost/alone:1", "alone.tar")
	s.run(`kelp image load server.tar; kelp image load --node kelp-2 alone.tar
		kelp --name kelp-2 shell -- sh -c 'echo second >/data/file'; kubectl label node kelp-2 rack=b`)
	s.keepNote("kelp-2")
	const loaded = `kelp image list -o json --node kelp-2 | jq -r '.[] | select(.name | startswith("localhost/")) | .name + .digest'`
	before, uids := s.run(loaded), s.run(notesUIDs)
	s.run("kelp snapshot save whole.kelp")
	s.prints("kelp snapshot save --other-nodes=false part.kelp 2>&1", "no volumes of kelp-2")

	s.run("kelp down --now --name kelp-2")
	s.fails("kelp snapshot save none.kelp", "kelp-2", "--partial")
	s.prints("test ! -e none.kelp; kelp snapshot save --partial part.kelp 2>&1; kelp status", "no volumes of kelp-2", "part.kelp, without kelp-2")

	// It says so before the user deletes the cluster to make way.
	s.fails("kelp snapshot restore whole.kelp", "audit-policy-file", "--mount "+s.Path("audit")+":/audit:ro", "nothing was changed")
	s.fails("kelp snapshot restore --skip-node third whole.kelp", `no node "third"`, "kelp-2")
	s.run(`printf '\nmounts: [{host: audit, node: /audit}]' >>kelp.yaml; kelp delete --yes`)
	s = s.with("KELP_CLUSTER=copy")
	s.prints(fmt.Sprintf("kelp snapshot restore --timeout %v --config kelp.yaml whole.kelp 2>&1", patience), "calls it copy-2")
	s.equals(`kelp shell -- cat /etc/kelp/node.json /etc/kelp/settings.json | jq -rs '.[0].config * .[1].config | .network.denyEgress[], .apiServer.flags."audit-policy-file", .mounts[].node'`,
		"192.0.2.0/24\n/audit/policy.yaml\n/audit")
	s.equals(loaded, before)
	s.equals(notesUIDs, uids)
	s.awaitNote("kelp-2")
	s.equals("kelp --name copy-2 shell -- cat /data/file; kubectl get nodes -l rack=b -o name", "second\nnode/kelp-2")
	s.equals("kelp shell -- sh -c 'ls /data'; kelp image list --node kelp | awk /alone/", "")
}

// keepNote starts a pod on a node, which leaves the node's name in a claim.
func (s terminal) keepNote(node string) {
	s.t.Helper()
	s.apply(fmt.Sprintf("{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: note-%s}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}}", node))
	s.startPodSpec("note-"+node, fmt.Sprintf(`nodeSelector: {kubernetes.io/hostname: %s}
hostUsers: false
terminationGracePeriodSeconds: 1
securityContext: {runAsUser: 999, runAsGroup: 33}
containers: [{name: c, image: registry.test/toolbox:1, volumeMounts: [{name: claim, mountPath: /claim}]}]
volumes: [{name: claim, persistentVolumeClaim: {claimName: note-%[1]s}}]`, node))
	s.run(`kubectl exec note-$1 -- sh -c "umask 077; echo $1 >/claim/note"`, node)
}

const notesUIDs = "kubectl get pods,pvc,nodes -o jsonpath={.items[*].metadata.uid}"

// awaitNote waits until the pod of keepNote finds its note, with the same owner.
func (s terminal) awaitNote(node string) {
	s.t.Helper()
	s.eventually("kubectl exec note-"+node+" -- sh -c 'cat /claim/note; stat -c %u:%g /claim/note'", node+"\n999:33")
}

func TestSnapshotsThatSaveThemselves(t *testing.T) {
	t.Parallel()
	s := newCluster(t, clusterSpec{config: "nodes: 2\n"})
	s.saveImage(images.OCIArchive, "localhost/server:1", "server.tar")
	s.run("kelp image load server.tar; cp kelp.yaml plain.yaml")
	s.keepNote("kelp-2")
	configure := func(snapshots string) string {
		return fmt.Sprintf(`(cat plain.yaml; echo 'snapshots: %s') >kelp.yaml; %s --config kelp.yaml`, snapshots, upCommand)
	}
	const status = "kelp status -o json | jq -r .snapshots"

	s.step("on a schedule", func(s terminal) {
		s.equals(status, "null")
		s.fails(configure(`{schedule: "61 * * * *"}`), "snapshots.schedule")
		s.fails(configure(`{schedule: "@daily", folder: /etc}`), "snapshots.folder")
		s.run("mkdir disk; ln -s disk backups")
		s.write("disk/kelp-scheduled-20200101T000000Z-aaaaaa.kelp", "the user's own")
		s.prints(configure(`{schedule: "@every 5s", keep: 1, folder: backups}`)+" 2>&1", "Applied with no restart", "snapshots.schedule")
		first := s.eventually(status+".last.file", "/backups/kelp-scheduled-")
		s.eventually(fmt.Sprintf("test ! -e %q", first))

		// An archive cannot hold this attribute, so the worker fails in the middle of its part.
		odd := dataDir("kelp-2") + "/lib/kelp/root/data/odd"
		s.run("touch " + odd)
		check(s.t, unix.Setxattr(s.Path(odd), "user.a=b", nil, 0))
		s.eventually("kelp status", "is saved, but without kelp-2", "cannot hold its attribute")
		s.fails("kelp snapshot save own.kelp", "cannot hold its attribute", "--skip-node kelp-2")
		s.prints("kelp snapshot save --skip-node kelp-2 own.kelp 2>&1; rm "+odd, "no volumes of kelp-2")

		s.run("ln -sfn kelp.yaml backups")
		s.eventually("kelp status", "Last snapshot:", "Failed snapshot:", "the last scheduled snapshot failed", "snapshots.folder")
		s.run("ln -sfn disk backups; cat backups/*aaaaaa.kelp")
		s.eventually(status+".failed", "null")
		s.run(configure("{}"))
		s.eventually("tar -tf $("+status+".last.file)", "nodes/kelp-2/var/lib/kelp/volumes/pvc-")
	})

	s.step("before an upgrade", func(s terminal) {
		s.run(`kubectl create configmap last; kelp down --now
			for record in $1/clusters/*/cluster.json; do
				older=$(jq '.kubernetes |= "v1.\(split(".")[1] | tonumber - 1).0"' $record); echo "$older" >$record
			done
			touch $1/snapshots; sha256sum $2/lib/etcd/member/snap/db $1/clusters/kelp/cluster.json >sums`, stateDir, dataDir("kelp"))
		s.fails(upCommand, "snapshot before the upgrade", "--upgrade-snapshot=false")
		s.prints("sha256sum -c sums; kelp status", "Failed snapshot:")
		s.prints("rm "+stateDir+"/snapshots; "+upCommand+" 2>&1", "the way back to Kubernetes")
		s.run("kubectl delete configmap last; kelp delete --yes; cp " + stateDir + "/snapshots/kelp/kelp-before-* back.kelp")
		s.equals("tar -xOf back.kelp etcd.db | head -c -32 | sha256sum | cut -c 1-64", s.run("head -c 64 sums"))
		s.run(fmt.Sprintf("kelp snapshot restore --timeout %v --config plain.yaml back.kelp; kubectl get configmap last", patience))
		s.awaitNote("kelp-2")
		s.prints("kelp image list --node kelp-2", "localhost/server:1")
		s.equals("ls "+stateDir+"/snapshots/kelp | wc -l", "1")
	})
}

// The fixtures must never be made anew.
func TestSnapshotFormatsRestore(t *testing.T) {
	t.Parallel()
	s := newUser(t, newHost(t), "ann", ordinary)
	s.reportOnFailure()
	restore := func(file string) {
		check(t, s.CopyFile("../../internal/contract/snapshot/testdata/"+file, file))
		s.run(fmt.Sprintf("kelp snapshot restore --timeout %v %s", patience, file))
	}
	restore("format1.kelp")
	s.equals("kubectl get pvc -o jsonpath={.items[*].metadata.uid}", "d607e2da-3bc5-4a1b-aa28-798f2221b66b")
	s.equals("kelp shell -- sh -c 'cd /var/lib/kelp/volumes/pvc-*; cat note; stat -c %u:%g note'", "remembered\n999:33")
	s.run("kelp delete --yes")

	restore("format2.kelp")
	s.equals("kubectl get secret door -o jsonpath={.data.word} | base64 -d", "sesame")
	s.equals("kelp shell -- sh -c 'cat /var/log/app/log; stat -c %s /data/holes; tail -c 4 /data/holes'", "logged\n53687091204\nend")
	if runtime.GOARCH == "amd64" {
		s.prints("kelp image list", "localhost/tiny:1")
	}
}
