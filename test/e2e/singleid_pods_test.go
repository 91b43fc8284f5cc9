//go:build e2e

package e2e

import (
	_ "embed"
	"fmt"
	"os"
	"testing"

	"kelp/test/images"
	"kelp/test/testhost"
)

// singleID is the cluster of a user who has no subordinate IDs. The node's
// /mnt/project is a colleague's folder, open only to a group that both are in.
var singleID = &lazyCluster{spec: clusterSpec{
	user:  testhost.UserOptions{SubIDs: testhost.NoSubIDs},
	flags: "--mount ~/project:/mnt/project",
	prepare: func(s terminal) {
		colleague := newUser(s.t, s.Host, "bob", testhost.UserOptions{SubIDs: testhost.NoSubIDs})
		s.Groups = []uint32{colleague.GID}
		s.write("project/results", "42")
		for path, mode := range map[string]os.FileMode{"project": 0o770 | os.ModeSetgid, "project/results": 0o640} {
			check(s.t, os.Chown(s.Path(path), int(colleague.UID), int(colleague.GID)))
			check(s.t, os.Chmod(s.Path(path), mode))
		}
	},
}}

func TestSingleIDSaysWhatItCosts(t *testing.T) {
	t.Parallel()
	s := singleID.join(t)
	s.prints("kelp status", "single", "ann has no subordinate IDs", "file owners protect nothing")
	s.prints("kelp doctor | grep -A1 '^warning.*subordinate IDs'", "/etc/subuid")

	s.createPod("apart", "hostUsers: false\ncontainers: [{name: c, image: registry.test/toolbox:1}]")
	s.awaitEvent("apart", "hostUsers: false needs subordinate IDs")
	s.equals("kubectl get pod apart -o jsonpath={.status.phase}", "Pending")
}

func TestSingleIDRunsNginx(t *testing.T) {
	t.Parallel()
	s := singleID.join(t)
	s.startPodSpec("web", `containers:
- {name: nginx, image: registry.test/nginx:1, readinessProbe: {httpGet: {port: 80}, periodSeconds: 1}}
- {name: client, image: registry.test/toolbox:1}`)
	s.prints("kubectl exec web -c client -- wget -qO- localhost", "nginx")
	s.eventually("kubectl logs web -c nginx", "Wget")
	if log := s.run("kubectl logs web -c nginx"); containsAll(log, []string{"[emerg]"}) {
		t.Fatal(log)
	}
}

func TestSingleIDRunsPostgres(t *testing.T) {
	t.Parallel()
	s := singleID.join(t)
	s.apply(`{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data},
 spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}`)
	const pod = `containers:
- name: db
  image: registry.test/postgres:1
  env: [{name: POSTGRES_PASSWORD, value: secret}]
  readinessProbe: {exec: {command: [pg_isready, -U, postgres]}, periodSeconds: 1, timeoutSeconds: 60}
  volumeMounts: [{name: data, mountPath: /var/lib/postgresql/data}]
volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]
`
	s.step("it starts as root and drops to its own user", func(s terminal) {
		s.startPodSpec("db", pod)
		s.run(`kubectl exec db -- psql -U postgres -c 'create table t as select 7 as n'; kubectl delete pod db`)
	})
	s.step("it starts as its own user on the same data", func(s terminal) {
		s.startPodSpec("db", pod+"securityContext: {runAsUser: 999, runAsNonRoot: true}")
		s.equals(`kubectl exec db -- psql -U postgres -Atc 'select n from t'`, "7")
	})
}

func TestSingleIDKeepsModesWithOnRootMismatch(t *testing.T) {
	t.Parallel()
	s := singleID.join(t)
	s.apply(`{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}}`)
	const pod = `securityContext: {runAsUser: 999, fsGroup: 999, fsGroupChangePolicy: %s}
containers: [{name: c, image: registry.test/toolbox:1, volumeMounts: [{name: data, mountPath: /data}]}]
volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]`
	s.startPodSpec("app", fmt.Sprintf(pod, "OnRootMismatch"))
	s.run("kubectl exec app -- touch /data/key")
	for policy, mode := range map[string]string{"OnRootMismatch": "600", "Always": "660"} {
		s.run("kubectl exec app -- chmod 600 /data/key; kubectl delete pod app")
		s.startPodSpec("app", fmt.Sprintf(pod, policy))
		s.equals("kubectl exec app -- stat -c %a /data/key", mode)
	}
}

func TestSingleIDShowsTheUserThatAPodAsksFor(t *testing.T) {
	t.Parallel()
	s := singleID.join(t)
	s.startPodSpec("app", `securityContext:
  {runAsUser: 33, runAsGroup: 2000, runAsNonRoot: true, fsGroup: 3000, supplementalGroups: [4000], seccompProfile: {type: RuntimeDefault}}
containers:
- name: plain
  image: registry.test/toolbox:1
  command: [sh, -c, 'echo $(id -u) $(id -G) $HOME >/scratch/first; trap exit TERM; sleep 86400 & wait']
  volumeMounts: [{name: scratch, mountPath: /scratch}]
- name: restricted
  image: registry.test/toolbox:1
  securityContext: {runAsUser: 1000680000, allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
volumes: [{name: scratch, emptyDir: {}}]`)
	const plain, restricted = "kubectl exec app -c plain -- ", "kubectl exec app -c restricted -- "
	s.eventually(plain+"cat /scratch/first", "33 2000 3000 4000 /var/www")
	s.equals(plain+"sh -c 'echo $(id -u) $(id -G) $HOME; stat -c %u:%g /scratch/first'", "33 2000 3000 4000 /var/www\n33:2000")
	s.equals(restricted+"sh -c 'echo $(id -u) $HOME'", "1000680000 /")
	s.prints(`script -qec "kubectl exec -it app -c plain -- sh -c 'tty; id -u'" /dev/null`, "/dev/pts/", "33")

	s.step("it reads its token", func(s terminal) {
		s.prints(`kubectl --kubeconfig /dev/null --server "$(kelp status -o json | jq -r .apiServer)" --insecure-skip-tls-verify \
			--token "$(`+restricted+`cat /var/run/secrets/kubernetes.io/serviceaccount/token)" auth whoami`, ":default")
	})
	s.step("it has no capabilities, and its seccomp profile holds", func(s terminal) {
		s.prints(plain+"cat /proc/1/status", "Uid:\t33\t33", "CapPrm:\t0000000000000000", "CapEff:\t0000000000000000", "CapBnd:\t00000000a80425fb")
		s.prints(restricted+"cat /proc/self/status", "CapEff:\t0000000000000000", "CapBnd:\t0000000000000000", "NoNewPrivs:\t1")
		s.fails(plain+"unshare -U true", "not permitted")
		s.fails(plain+"nsenter -t 1 -U true", "not permitted")
		s.fails(plain+"chroot / true", "not permitted")
	})
	s.step("exec can look into the main process", func(s terminal) {
		s.prints(plain+"cat /proc/1/environ", "HOSTNAME=app")
	})
}

//go:embed testdata/become/main.go
var becomeSource string

func TestSingleIDLetsRootChangeUsers(t *testing.T) {
	t.Parallel()
	s := singleID.join(t)
	image := images.Debian
	image.Name = "become:1"
	image.Layers = append([]images.Layer{{Programs: map[string]string{"/opt/become": becomeSource}}}, image.Layers...)
	check(t, reg.Push(t.Context(), image))
	s.startPodSpec("box", `containers:
- {name: root, image: registry.test/become:1}
- {name: powerless, image: registry.test/become:1, securityContext: {capabilities: {drop: [ALL]}}}`)
	const root = "kubectl exec -i box -c root -- "
	s.equals(root+"sh -c '/opt/become 999 /bin/sh -c \"id -u; id -G; stat -c %u /tmp\"; id -u'", "999\n999 44\n999\n0")
	s.equals(root+"env PATH=/none:/nor:/usr/bin:/bin setpriv --reuid 33 --regid 33 --clear-groups id -un", "www-data")
	// As PAM does for su, this resets the limit that carries a process's identity.
	s.equals(root+"/opt/become 999 /bin/sh -c 'ulimit -w unlimited; id -u'", "999")
	s.fails(root+"/opt/become 999 /bin/sh -c '/opt/become 0 /bin/true'", "not permitted")
	s.fails("kubectl exec box -c powerless -- /opt/become 999 /bin/true", "not permitted")

	s.step("dpkg installs a package with files of other users", func(s terminal) {
		s.run(root+`sh -e <<<"$1"`, `cd /tmp
			mkdir -p tree/srv/site control
			echo hello >tree/srv/site/index
			printf 'Package: site\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: a site\n' >control/control
			printf '#!/bin/sh -e\nchown -R postgres:postgres /srv/site\n' >control/postinst
			chmod +x control/postinst
			echo 2.0 >debian-binary
			tar -C control -cf control.tar .
			tar -C tree --owner 33 --group 33 -cf data.tar .
			echo '!<arch>' >site.deb
			for f in debian-binary control.tar data.tar; do
				printf '%-16s%-12s%-6s%-6s%-8s%-10s\140\n' $f 0 0 0 644 $(stat -c %s $f) | cat - $f >>site.deb
			done
			dpkg -i site.deb`)
		s.equals(root+`sh -c 'dpkg-query -W -f "\${Status} " site; cat /srv/site/index'`, "install ok installed hello")
	})
}

func TestSingleIDReachesAProjectFolder(t *testing.T) {
	t.Parallel()
	s := singleID.join(t)
	s.startPodSpec("job", `containers:
- {name: root, image: registry.test/toolbox:1, volumeMounts: [{name: project, mountPath: /project}]}
- {name: user, image: registry.test/toolbox:1, volumeMounts: [{name: project, mountPath: /project}], securityContext: {runAsUser: 1000}}
volumes: [{name: project, hostPath: {path: /mnt/project}}]`)
	for _, container := range []string{"root", "user"} {
		s.equals("kubectl exec job -c "+container+" -- cat /project/results", "42")
		s.run(`kubectl exec job -c "$1" -- sh -c "touch /project/$1 && chown 7:7 /project/$1"`, container)
		s.equals("stat -c %U:%G project/"+container, "ann:bob")
	}
}
