//go:build e2e

package e2e

import (
	"fmt"
	"strings"
)

func checkVolumesOfOwnUsers(s terminal) {
	s.run(`kubectl create configmap settings --from-literal=key=old
		kubectl create secret generic keys --from-literal=key=old`)
	s.apply(`{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data},
  spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 10Mi}}}}`)
	s.startPodSpec("first", `hostUsers: false
securityContext: {fsGroup: 2000}
containers:
- name: root
  image: registry.test/toolbox:1
  volumeMounts:
  - {name: disk, mountPath: /disk}
  - {name: memory, mountPath: /memory}
  - {name: settings, mountPath: /settings}
  - {name: keys, mountPath: /keys}
  - {name: labels, mountPath: /labels}
  - {name: image, mountPath: /image}
  - {name: data, mountPath: /data}
  - {name: path, mountPath: /path}
- name: user
  image: registry.test/toolbox:1
  securityContext: {runAsUser: 1000}
  volumeMounts:
  - {name: disk, mountPath: /part, subPath: a/b}
  - {name: settings, mountPath: /key, subPath: key}
  - {name: data, mountPath: /data, subPath: user}
volumes:
- {name: disk, emptyDir: {}}
- {name: memory, emptyDir: {medium: Memory}}
- {name: settings, configMap: {name: settings, defaultMode: 0400}}
- {name: keys, secret: {secretName: keys, defaultMode: 0400}}
- {name: labels, downwardAPI: {items: [{path: all, fieldRef: {fieldPath: metadata.labels}}]}}
- {name: image, image: {reference: registry.test/toolbox:1}}
- {name: data, persistentVolumeClaim: {claimName: data}}
- {name: path, hostPath: {path: /data/by-hand, type: DirectoryOrCreate}}`)
	owners := func(pod, files, want string) {
		s.t.Helper()
		s.equals(fmt.Sprintf("kubectl exec %s -- stat -L -c %%u:%%g %s | sort -u", pod, files), want)
	}
	s.run(`kubectl exec first -c user -- sh -c 'cat /key /var/run/secrets/*/serviceaccount/token; touch /part/f; echo kept >/data/f; chmod 4600 /data/f'
		kubectl exec first -c root -- touch /new /memory/f /path/f`)
	owners("first -c root", "/ /new /path/f /bin/busybox /image/bin/busybox /etc/hosts /etc/hostname /etc/resolv.conf /dev/termination-log", "0:0")
	owners("first -c root", "/disk /disk/a /disk/a/b /memory/f /settings/key /keys/key /labels/all /data /data/user", "0:2000")
	owners("first -c root", "/disk/a/b/f /data/user/f", "1000:2000")

	// An annotation makes the kubelet look at the pod's volumes at once.
	s.run(`kubectl patch configmap settings -p '{"data": {"key": "new"}}'
		kubectl patch secret keys -p '{"stringData": {"key": "new"}}'`)
	s.eventually(`kubectl annotate --overwrite pod first looked=$RANDOM
		kubectl exec first -c root -- sh -c 'cat /settings/key /keys/key; stat -L -c %u:%g /settings/key /keys/key | xargs'`, "newnew0:2000 0:2000")

	claimant := `hostUsers: %t
containers: [{name: c, image: registry.test/toolbox:1, volumeMounts: [{name: data, mountPath: /data}, {name: path, mountPath: /path}]}]
volumes: [{name: data, persistentVolumeClaim: {claimName: data}}, {name: path, hostPath: {path: /data}}]`
	const read = " -- sh -c 'cat /data/user/f; stat -c \"%u:%g %a\" /data/user/f'"
	// Two pods use the claim at once. The later one has a user that a small block lacks.
	s.startPodSpec("beside", `hostUsers: false
securityContext: {runAsUser: 4321, fsGroup: 2000}
containers: [{name: c, image: registry.test/toolbox:1, volumeMounts: [{name: data, mountPath: /data}]}]
volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]`)
	s.run("kubectl exec beside -- sh -c 'echo both >/data/beside'")
	owners("beside", "/data/user/f", "1000:2000")
	s.equals("kubectl exec first -c root -- cat /data/beside", "both")
	s.run("kubectl delete pod beside")

	// A hostPath is not shared.
	s.createPod("second", fmt.Sprintf(claimant, false))
	s.awaitEvent("second", "the claim is in use by pod default/first")
	owners("first -c root", "/data/user/f", "1000:2000")
	s.run("kubectl delete pod first; kubectl annotate pod second looked=now")
	s.await("--for=condition=Ready pod/second")
	s.equals("kubectl exec second"+read, "kept\n1000:2000 4600")
	s.run("kubectl delete pod second")
	s.startPodSpec("ordinary", fmt.Sprintf(claimant, true))
	s.equals("kubectl exec ordinary"+read, "kept\n1000:2000 4600")
	owners("ordinary", "/data/beside", "4321:2000")
	owners("ordinary", "/path /path/by-hand/f", "0:0")
	s.run("kubectl delete pod ordinary")

	// It changes the owner of its image's volume, and checks it.
	s.startPodSpec("postgres", `hostUsers: false
containers:
- name: c
  image: registry.test/postgres:1
  env: [{name: POSTGRES_PASSWORD, value: secret}]
  readinessProbe: {tcpSocket: {port: 5432}, periodSeconds: 1}`)
	s.run("kubectl delete pod postgres")
}

func checkRefusalsOfOwnUsers(s terminal) {
	const listing = "find share -printf '%U:%G %m %p\\n'"
	before := s.run(listing)
	s.apply(`apiVersion: v1
kind: PersistentVolume
metadata: {name: shared}
spec:
  storageClassName: by-hand
  accessModes: [ReadWriteOnce]
  capacity: {storage: 10Mi}
  local: {path: /mnt/share/volume}
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/os, operator: Exists}]}]}}
---
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: shared},
  spec: {storageClassName: by-hand, accessModes: [ReadWriteOnce], resources: {requests: {storage: 10Mi}}}}`)
	const mounting = "containers: [{name: c, image: registry.test/toolbox:1, volumeMounts: [{name: v, mountPath: /v}]}]\n"
	for name, volume := range map[string]string{"host-path": "hostPath: {path: /mnt/share/volume}", "local-volume": "persistentVolumeClaim: {claimName: shared}"} {
		for _, m := range []mode{modes[0], modes[3]} {
			pod := name + "-" + m.name
			s.apply(fmt.Sprintf("{apiVersion: v1, kind: Pod, metadata: {name: %s}, spec: {%s securityContext: {fsGroup: 2000}, %s, volumes: [{name: v, %s}]}}", pod, m.spec, mounting, volume))
			s.await("--for=condition=Ready pod/" + pod)
			s.equals("kubectl exec "+pod+" -- sh -c 'cat /v/file; stat -c %u /v/file; cat /v/private /v/new 2>&1 | grep -c denied; touch /v/new 2>&1 | grep -c denied'", "mine\n65534\n1\n1")
			s.run("kubectl delete pod " + pod)
		}
	}
	cases := map[string][2]string{
		"node-data": {mounting + "volumes: [{name: v, hostPath: {path: /var/lib/kubelet}}]", "kelp changes no owners in the node's own folders"},
		"user": {
			"containers: [{name: c, image: registry.test/toolbox:1, securityContext: {runAsUser: 65536}}]",
			"user 65536 (runAsUser, or the image's USER) is beyond the IDs of the pod's user namespace, which are 0-65535",
		},
		"group": {"securityContext: {fsGroup: 70000}\ncontainers: [{name: c, image: registry.test/toolbox:1}]", "group 70000 (runAsGroup, fsGroup"},
	}
	var names []string
	for name, c := range cases {
		s.createPod(name, "hostUsers: false\n"+c[0])
		names = append(names, name)
	}
	for name, c := range cases {
		s.awaitEvent(name, c[1])
	}
	s.equals(listing, before)
	s.run("kubectl delete pod " + strings.Join(names, " "))
}
