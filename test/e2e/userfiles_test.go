//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	"kelp/test/testhost"
)

func localClaim(name, path, more string) string {
	return fmt.Sprintf(`apiVersion: v1
kind: PersistentVolume
metadata: {name: %s}
spec:
  storageClassName: %[1]s
  capacity: {storage: 1Gi}
  accessModes: [ReadWriteOnce]
  local: {path: %[2]s}
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: Exists}]}]}}
  %[3]s
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: %[1]s}
spec: {storageClassName: %[1]s, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
`, name, path, more)
}

func TestTheUsersFilesAreKept(t *testing.T) {
	t.Parallel()
	for name, user := range map[string]testhost.UserOptions{"subordinate IDs": ordinary, "a single ID": singleID.spec.user} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newCluster(t, clusterSpec{
				user:  user,
				flags: "--mount ~/project:/project --mount ~/project/sub:/srv/outer/inner --mount ~/reference:/reference:ro --mount ~/note:/gone/note",
				prepare: func(s terminal) {
					s.run("mkdir -p project/{sub,a,b,late,home,alias} reference/late other; echo mine | tee note project/{sub,a,b}/file; chmod 600 project/*/file")
					// As systemd has all mounts.
					admin(s).run(`mount --bind "$1" "$1"; mount --make-shared "$1"`, s.Home)
				},
			})
			s.step("fsGroup", testFSGroupSparesMounts)
			s.step("the host mounts later", testLateMounts)
			s.step("down and up", testWhatOutlivesDown)
		})
	}
}

func testFSGroupSparesMounts(s terminal) {
	const modes = "find project -printf '%p %U:%G %m\n' | sort"
	before := s.run(modes)
	s.run("kelp shell -- sh -ec 'ln -s /project/b /data/link; mkdir /data/own; touch /data/own/file'")
	s.apply(strings.Join([]string{
		localClaim("direct", "/project/a", ""), localClaim("linked", "/data/link", ""),
		localClaim("above", "/srv/outer", "mountOptions: [rbind]"), localClaim("own", "/data/own", ""),
	}, "---\n"))
	s.startPodSpec("grouped", `securityContext: {fsGroup: 2000}
containers:
- name: c
  image: registry.test/toolbox:1
  volumeMounts: [{name: direct, mountPath: /direct, subPath: file}, {name: linked, mountPath: /linked}, {name: above, mountPath: /above}, {name: own, mountPath: /own}]
volumes:
- {name: direct, persistentVolumeClaim: {claimName: direct}}
- {name: linked, persistentVolumeClaim: {claimName: linked}}
- {name: above, persistentVolumeClaim: {claimName: above}}
- {name: own, persistentVolumeClaim: {claimName: own}}`)
	s.equals("kubectl exec grouped -- cat /direct /linked/file | xargs", "mine mine")
	s.equals(modes, before)
	s.equals("kubectl exec grouped -- stat -c %a /own/file", "664")
	s.awaitEvent("grouped", "FSGroupNotApplied")
}

func testLateMounts(s terminal) {
	admin(s).run(`cd "$1"; for dir in project/late reference/late; do mount -t tmpfs late $dir; echo late >$dir/file; done`, s.Home)
	s.equals("kelp shell -- sh -ec 'touch /project/late/written; cat /project/late/file; ls /reference/late'", "late")
	s.run("test -e project/late/written")
	s.fails("kelp shell -- touch /reference/late/written", "Read-only")
	admin(s).run(`cd "$1"; umount project/late reference/late`, s.Home)
	s.equals("kelp shell -- ls /project/late", "")

	// These would be ways to the state folder, and to write to a read-only mount.
	admin(s).run(`cd "$1"; mount --bind .local project/home; mount --bind reference project/alias`, s.Home)
	staged := s.run("kelp shell -- sh -c 'dirname $(ls -d /kelp/mounts/*/alias)'")
	s.eventually("kelp logs init", "at /project/home is left out", "at /project/alias is left out", "at "+staged+"/alias is left out")
	s.equals("kelp shell -- find /project/home /project/alias "+staged+"/home "+staged+"/alias -mindepth 1", "")
	admin(s).run(`cd "$1"; umount project/home project/alias`, s.Home)
}

func testWhatOutlivesDown(s terminal) {
	const kept = "/opt/app /home/app /etc/app /usr/local/app /root/app /opt/cni/app /bin/app /new/app /data/app"
	s = s.with("KEPT="+kept, "ROOT="+stateDir+"/clusters/kelp/nodes/kelp/data/lib/kelp/root")
	s.startPodSpec("writer", `containers: [{name: c, image: "registry.test/toolbox:1", volumeMounts: [{name: root, mountPath: /host}]}]
volumes: [{name: root, hostPath: {path: /}}]`)
	s.run(`for dir in $KEPT; do kubectl exec writer -- sh -ec "mkdir -p /host$dir; echo $dir >/host$dir/file"; done`)
	s.fails("kubectl exec writer -- sh -c 'echo >>/host/etc/hosts'", "Read-only")
	s.run("kelp down")
	// As a pod could.
	s.run(`cd $ROOT; rm -r sbin bin/ls etc/cni run mnt; echo >bin/ls; ln -s ~/other etc/cni; ln -s ~/other run; ln -s /var/lib/kelp/volumes mnt`)
	s.equals(`cd $ROOT; for dir in $KEPT; do cat .$dir/file; done | xargs`, kept)
	s.equals("cat $ROOT/etc/{hosts,machine-id,resolv.conf}; find $ROOT -name settings.json", "")

	s.run(`cd $ROOT/../../kubelet; : >cpu_manager_state; truncate -s 20 *ed_pods_state memory_manager_state; printf '{"da' | tee dra_manager_state device-plugins/kubelet_internal_checkpoint`)
	s.fails(upCommand+" --mount ~/other:/mnt/claim", "goes through a link")
	s.fails(upCommand+" --unmount /nothing", "no such mount", "/project")
	s.run(upCommand + " --mount ~/other:/other --mount ~/other:/reference --unmount ~/note")
	s.equals("kelp shell -- sh -ec 'cat /project/a/file; touch /other/one /reference/two; ls /other; test ! -e /gone' | xargs", "mine one two")
	s.await("--for=condition=Ready pod/writer pod/grouped")
	s.equals(`for dir in $KEPT; do kelp shell -- cat $dir/file; done | xargs`, kept)
	s.equals("ls other | xargs", "one two")

	r := s.try("kelp down --now; " + upCommand + " --config kelp.yaml --mount ~/project:/project --unmount /other")
	if r.code != 0 || strings.Count(r.stderr, "is dropped") != 2 || !containsAll(r.stderr, []string{"other:/reference is not in", "sub:/srv/outer/inner is not in"}) {
		s.t.Errorf("%v\nwant it to name the two mounts that the file drops", r)
	}
}
