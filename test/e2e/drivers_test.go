//go:build e2e

package e2e

import (
	"errors"
	"flag"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"kelp/test/images"
)

var drivers = flag.String("drivers", "", "the `folder` with the programs csi-driver, dra-test-driver and nvidia-cdi-hook")

// driverManifest has the hostPaths and the propagation that real drivers' charts have.
const driverManifest = `
{apiVersion: v1, kind: ServiceAccount, metadata: {name: drivers}}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, metadata: {name: drivers},
 roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin}, subjects: [{kind: ServiceAccount, name: drivers, namespace: default}]}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: drivers}
spec:
  selector: {matchLabels: {app: drivers}}
  template:
    metadata: {labels: {app: drivers}}
    spec:
      serviceAccountName: drivers
      priorityClassName: system-node-critical
      containers:
      - name: csi
        image: registry.test/drivers:1
        command: [/csi-driver]
        securityContext: {privileged: true}
        volumeMounts:
        - {name: registry, mountPath: /var/lib/kubelet/plugins_registry}
        - {name: plugins, mountPath: /var/lib/kubelet/plugins, mountPropagation: Bidirectional}
        - {name: pods, mountPath: /var/lib/kubelet/pods, mountPropagation: Bidirectional}
        - {name: data, mountPath: /data}
      - name: dra
        image: registry.test/drivers:1
        command: [/dra-test-driver, kubelet-plugin, --node-name=kelp]
        volumeMounts:
        - {name: registry, mountPath: /var/lib/kubelet/plugins_registry}
        - {name: dra, mountPath: /var/lib/kubelet/plugins/test-driver.cdi.k8s.io}
        - {name: cdi, mountPath: /var/run/cdi}
      volumes:
      - {name: registry, hostPath: {path: /var/lib/kubelet/plugins_registry, type: Directory}}
      - {name: plugins, hostPath: {path: /var/lib/kubelet/plugins, type: Directory}}
      - {name: dra, hostPath: {path: /var/lib/kubelet/plugins/test-driver.cdi.k8s.io, type: DirectoryOrCreate}}
      - {name: pods, hostPath: {path: /var/lib/kubelet/pods, type: Directory}}
      - {name: data, hostPath: {path: /var/lib/csi-data, type: DirectoryOrCreate}}
      - {name: cdi, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}}
---
{apiVersion: storage.k8s.io/v1, kind: CSIDriver, metadata: {name: io.kubernetes.storage.mock}, spec: {attachRequired: false}}
---
{apiVersion: v1, kind: PersistentVolume, metadata: {name: csi}, spec: {accessModes: [ReadWriteOnce], capacity: {storage: 1Gi},
 csi: {driver: io.kubernetes.storage.mock, volumeHandle: "1"}}}
---
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: csi}, spec: {accessModes: [ReadWriteOnce], storageClassName: "", resources: {requests: {storage: 1Gi}}}}
---
{apiVersion: resource.k8s.io/v1, kind: DeviceClass, metadata: {name: test}, spec: {selectors: [{cel: {expression: "device.driver == 'test-driver.cdi.k8s.io'"}}]}}
---
{apiVersion: resource.k8s.io/v1, kind: ResourceClaim, metadata: {name: device}, spec: {devices: {
 requests: [{name: one, exactly: {deviceClassName: test}}], config: [{opaque: {driver: test-driver.cdi.k8s.io, parameters: {colour: green}}}]}}}
`

func needDrivers(t *testing.T) {
	if *drivers == "" {
		t.Skip("make test-drivers runs this")
	}
}

func TestDriversServeAPodAcrossAStop(t *testing.T) {
	needDrivers(t)
	csi, csiErr := images.Copy(filepath.Join(*drivers, "csi-driver"), "/csi-driver", 0o755)
	dra, draErr := images.Copy(filepath.Join(*drivers, "dra-test-driver"), "/dra-test-driver", 0o755)
	im := images.Toolbox
	im.Name, im.Layers = "drivers:1", append(slices.Clip(im.Layers), images.Layer{Files: []images.File{csi, dra}})
	check(t, errors.Join(csiErr, draErr, reg.Push(t.Context(), im)))
	for name, spec := range map[string]clusterSpec{"subordinate IDs": {}, "a single ID": {user: singleID.spec.user}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newCluster(t, spec)
			s.apply(driverManifest)
			s.startPodSpec("user", `containers: [{name: c, image: registry.test/toolbox:1, volumeMounts: [{name: v, mountPath: /v}], resources: {claims: [{name: d}]}}]
volumes: [{name: v, persistentVolumeClaim: {claimName: csi}}]
resourceClaims: [{name: d, resourceClaimName: device}]`)
			const inPod = "kubectl exec user -- sh -c 'cat /v/row; echo $user_colour'"
			s.run("kubectl exec user -- sh -c 'echo kept >/v/row'")
			s.equals(inPod, "kept\ngreen")
			s.equals("kelp shell -- cat /var/lib/csi-data/1/row", "kept")

			s.run("kelp down; " + upCommand)
			// If the DRA driver is not back yet, the kubelet tries again after 60 to 90 seconds.
			s.run("kubectl wait --timeout 5m --for=condition=Ready pod/user")
			s.equals(inPod, "kept\ngreen")
			s.run("kubectl delete pod user")
			s.eventually("kelp shell -- cat /proc/mounts | grep -c 'kubernetes.io~csi' || true", "0")
			s.equals("kelp shell -- cat /var/lib/csi-data/1/row", "kept")
		})
	}
}

// gpuSpec has the shape of what nvidia-ctk writes, and NVIDIA's own hooks. Its devices are harmless ones.
const gpuSpec = `cdiVersion: 0.5.0
kind: nvidia.com/gpu
devices:
- name: "0"
  containerEdits:
    deviceNodes:
    - {path: /dev/nvidia0, hostPath: /run/gpu/nvidia0}
    - {path: /dev/dri/card1, hostPath: /run/gpu/card1}
    - {path: /dev/nvidia-caps/nvidia-cap2, hostPath: /run/gpu/nvidia-cap2}
    hooks:
    - {hookName: createContainer, path: HOOK, args: [nvidia-cdi-hook, create-symlinks, --link, "../card1::/dev/dri/by-path/pci-0000:01:00.0-card"]}
containerEdits:
  mounts: [{hostPath: LIBRARY, containerPath: /usr/lib/nvidia/libseccomp.so.2, options: [ro, nosuid, nodev, rbind, rprivate]}]
  hooks:
  - {hookName: createContainer, path: HOOK, args: [nvidia-cdi-hook, enable-cuda-compat, --host-driver-version=999.88.77]}
  - {hookName: createContainer, path: HOOK, args: [nvidia-cdi-hook, update-ldcache, --folder, /usr/lib/nvidia]}
  - {hookName: createContainer, path: HOOK, args: [nvidia-cdi-hook, disable-device-node-modification]}
`

func TestDriversOfNVIDIARunTheirHooks(t *testing.T) {
	needDrivers(t)
	for name, spec := range map[string]clusterSpec{"subordinate IDs": {}, "a single ID": {user: singleID.spec.user}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			spec.config = "cdi: {specDirs: [cdi], devices: [nvidia.com/gpu=0]}\n"
			spec.prepare = func(s terminal) {
				admin(s).run(`mkdir /run/gpu; mount -t tmpfs -o mode=755 gpu /run/gpu; cd /run/gpu
					mknod -m 666 nvidia0 c 1 5; mknod -m 660 card1 c 1 5; mknod -m 444 nvidia-cap2 c 1 5`)
				check(t, s.Install(filepath.Join(*drivers, "nvidia-cdi-hook"), "nvidia-cdi-hook"))
				s.write("cdi/nvidia.yaml", strings.NewReplacer("HOOK", s.Path("bin/nvidia-cdi-hook"), "LIBRARY", s.run("ls /usr/lib/*/libseccomp.so.2")).Replace(gpuSpec))
			}
			s := newCluster(t, spec)
			s.prints("kelp status", "pods do not get /dev/dri/card1")
			s.startPodSpec("cuda", "containers: [{name: c, image: registry.test/debian:1, resources: {limits: {nvidia.com/gpu: 1}}}]")
			s.prints("kubectl exec cuda -- ldconfig -p", "=> /usr/lib/nvidia/libseccomp.so.2")
			s.equals("kubectl exec cuda -- head -qc 2 /dev/nvidia0 /dev/nvidia-caps/nvidia-cap2 | wc -c", "4")
		})
	}
}
