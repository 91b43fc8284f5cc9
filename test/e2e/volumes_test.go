//go:build e2e

package e2e

import "testing"

func TestVolumesFromTheAPI(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	s.run(`kubectl create configmap settings --from-literal colour=green
		kubectl create secret generic keys --from-literal door=sesame`)
	s.startPodSpec("reader", `
securityContext: {runAsUser: 1234, runAsGroup: 1234, fsGroup: 5678}
initContainers:
- name: writer
  image: registry.test/toolbox:1
  command: [sh, -ec, "echo disk >/disk/file; echo memory >/memory/file"]
  volumeMounts: [{name: disk, mountPath: /disk}, {name: memory, mountPath: /memory}]
containers:
- name: reader
  image: registry.test/toolbox:1
  volumeMounts:
  - {name: disk, mountPath: /disk}
  - {name: memory, mountPath: /memory}
  - {name: settings, mountPath: /settings}
  - {name: settings, mountPath: /etc/colour, subPath: colour}
  - {name: keys, mountPath: /keys}
  - {name: self, mountPath: /self}
  - {name: projected, mountPath: /projected}
volumes:
- {name: disk, emptyDir: {}}
- {name: memory, emptyDir: {medium: Memory}}
- {name: settings, configMap: {name: settings}}
- {name: keys, secret: {secretName: keys, defaultMode: 0440}}
- {name: self, downwardAPI: {items: [{path: name, fieldRef: {fieldPath: metadata.name}}]}}
- name: projected
  projected: {sources: [{configMap: {name: settings}}, {serviceAccountToken: {path: token}}]}`)

	s.equals("kubectl exec reader -- awk 1 /disk/file /memory/file /settings/colour /etc/colour /keys/door /self/name /projected/colour",
		"disk\nmemory\ngreen\ngreen\nsesame\nreader\ngreen")
	s.equals("kubectl exec reader -- stat -Lc '%u:%g %a' /disk/file /keys/door", "1234:5678 644\n0:5678 440")
	s.equals("kubectl exec reader -- stat -fc %T /memory /keys", "tmpfs\ntmpfs")
	s.prints(`kubectl create -o jsonpath={.status.user.username} -f - <<-END
		{"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview",
		 "spec": {"token": "$(kubectl exec reader -- cat /projected/token)"}}
		END`, "system:serviceaccount:", ":default")

	// The annotation makes the kubelet look now, not within the minute.
	s.run(`kubectl patch configmap settings -p '{"data": {"colour": "blue"}}'`)
	s.eventually("kubectl annotate pod reader --overwrite nudge=$RANDOM; kubectl exec reader -- cat /settings/colour", "blue")
	s.run("kubectl delete pod reader")
}

func TestHostPathAndLocalVolumes(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	s.write("share/project/input", "from the host")
	s.write("share/disk/input", "from the local disk")
	t.Cleanup(func() { s.try("kubectl delete pv local-disk --wait=false") })
	s.apply(`apiVersion: v1
kind: PersistentVolume
metadata: {name: local-disk}
spec:
  storageClassName: by-hand
  capacity: {storage: 1Gi}
  accessModes: [ReadWriteOnce]
  local: {path: /mnt/share/disk}
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [kelp]}]}]}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: disk}
spec: {storageClassName: by-hand, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
`)
	s.startPodSpec("worker", `
containers:
- name: worker
  image: registry.test/toolbox:1
  volumeMounts: [{name: project, mountPath: /project}, {name: disk, mountPath: /disk}]
volumes:
- {name: project, hostPath: {path: /mnt/share/project, type: Directory}}
- {name: disk, persistentVolumeClaim: {claimName: disk}}`)
	s.run("kubectl exec worker -- sh -ec 'cp /project/input /disk/output; cp /disk/input /project/output'")
	s.equals("awk 1 share/disk/output share/project/output", "from the host\nfrom the local disk")
	s.equals("stat -c %U share/project/output", s.Name)
}

func TestDefaultStorageClassProvisionsAndReclaims(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	s.apply(`apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
`)
	const pod = `
securityContext: {runAsUser: 1234, fsGroup: 1234}
containers: [{name: user, image: "registry.test/toolbox:1", volumeMounts: [{name: data, mountPath: /data}]}]
volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]`
	s.startPodSpec("first", pod)
	s.equals("kubectl get pvc data -o jsonpath='{.spec.storageClassName} {.status.phase}'", "local Bound")
	s.run(`kubectl exec first -- sh -c "echo kept >/data/$NAMESPACE"; kubectl delete pod first`)
	s.startPodSpec("second", pod)
	s.equals("kubectl exec second -- cat /data/$NAMESPACE", "kept")

	const find = `kelp shell -- find /var/lib/kelp/volumes -name $NAMESPACE`
	s.eventually(find, "/var/lib/kelp/volumes/")
	volume := s.run("kubectl get pvc data -o jsonpath={.spec.volumeName}")
	s.run("kubectl delete pod second")
	s.eventually(`mounts=$(kelp shell -- cat /proc/mounts); [[ $mounts != *` + volume + `* ]]`)
	s.write("share/unclaimed/file", "the user's own")
	s = s.with("INSIDE=/var/lib/kelp/volumes/" + volume + "/inside")
	s.run(`kelp shell -- sh -ec "mkdir $INSIDE; mount --bind /mnt/share/unclaimed $INSIDE"`)
	s.run("kubectl delete pvc data")
	s.eventually("kubectl get events -n default --field-selector involvedObject.name="+volume, "deletes nothing through a mount")
	s.equals("cat share/unclaimed/file; kelp shell -- umount $INSIDE", "the user's own")
	s.await("--for=delete pv/" + volume)
	s.eventually(`found=$(` + find + `); [ -z "$found" ]`)
}

func TestVolumesThatCannotWorkSaySo(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	s.createPod("nfs", `
containers: [{name: user, image: "registry.test/toolbox:1", volumeMounts: [{name: data, mountPath: /data}]}]
volumes: [{name: data, nfs: {server: registry.test, path: /export}}]`)
	s.apply(`apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: raw}
spec: {volumeMode: Block, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
`)
	s.createPod("block", `
containers: [{name: user, image: "registry.test/toolbox:1", volumeDevices: [{name: data, devicePath: /dev/data}]}]
volumes: [{name: data, persistentVolumeClaim: {claimName: raw}}]`)
	s.awaitEvent("nfs", "NFS volumes cannot work", "--mount")
	s.awaitEvent("block", "block volumes cannot work", "Filesystem")
}
