//go:build e2e

package e2e

import (
	"strings"
	"testing"

	"kelp/test/images"
)

func TestSurfaceRefusals(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	create := func(overrides string) string {
		return "kubectl run refused --image registry.test/toolbox:1 --override-type strategic --overrides '" + overrides + "'"
	}
	s.fails(create(`{"spec": {"securityContext": {"appArmorProfile": {"type": "RuntimeDefault"}}}}`), "AppArmor", "host's root")
	s.fails(create(`{"metadata": {"annotations": {"container.apparmor.security.beta.kubernetes.io/refused": "localhost/mine"}}}`), "AppArmor", "host's root")
	s.fails(create(`{"spec": {"containers": [{"name": "refused", "resources": {"limits": {"hugepages-2Mi": "2Mi", "memory": "1Gi"}}}]}}`), "hugepages-2Mi", "rootless")
	s.fails(create(`{"spec": {"volumes": [{"name": "big", "emptyDir": {"medium": "HugePages"}}]}}`), "volume big", "rootless")
	s.run(create(`{"spec": {"securityContext": {"appArmorProfile": {"type": "Unconfined"}}}}`))
	s.await("--for=condition=Ready pod/refused")
}

// A harmless device: a pod's /dev/gadget0 is the host's /dev/zero. The hook reads
// its input, since crun 1.8 fails a container whose hook has closed it.
const gadgetSpec = `cdiVersion: 0.6.0
kind: example.com/gadget
containerEdits:
  env: [GADGET_DRIVER=1]
  mounts: [{hostPath: HOME/driver.txt, containerPath: /opt/driver.txt, options: [ro, bind]}]
  hooks: [{hookName: createContainer, path: /usr/bin/dd, args: [dd, of=/dev/null, status=none]}]
devices:
- {name: one, containerEdits: {deviceNodes: [{path: /dev/gadget0, hostPath: /dev/zero}]}}
- {name: twin, containerEdits: {deviceNodes: [{path: /dev/gadget0, hostPath: /dev/zero}]}}
- {name: unlisted, containerEdits: {deviceNodes: [{path: /dev/gadget1, hostPath: /dev/full}]}}
- {name: closed, containerEdits: {deviceNodes: [{path: /dev/gadget2, hostPath: /run/closed}]}}
`

const gadgetPod = "containers: [{name: main, image: registry.test/toolbox:1, resources: {limits: {example.com/gadget: 1}}}]"

var bindfs = images.Image{
	Name: "bindfs:1", Config: images.Toolbox.Config,
	Layers: []images.Layer{{Packages: []string{"bindfs", "dash", "coreutils"}}},
}

// tunedPod has one sysctl that can be set here, and one that cannot.
const tunedPod = `securityContext:
  sysctls: [{name: net.ipv4.tcp_keepalive_time, value: "123"}, {name: net.ipv4.ping_group_range, value: "0 2147483647"}]
` + idleContainer

func TestSurface(t *testing.T) {
	t.Parallel()
	check(t, reg.Push(t.Context(), bindfs))
	s := newCluster(t, clusterSpec{
		config: `mounts: [{host: profiles, node: /var/lib/kubelet/seccomp, readOnly: true}]
kubelet: {config: {allowedUnsafeSysctls: [net.core.somaxconn, kernel.msgmax]}}
cdi: {specDirs: [cdi], devices: [example.com/gadget=one, example.com/gadget=twin]}
`,
		prepare: func(s terminal) {
			check(s.t, s.Host.OfferFUSE(s.t.Context()))
			s.write("profiles/no-mkdir.json", `{"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"}]}`)
			s.write("cdi/gadget.yaml", strings.ReplaceAll(gadgetSpec, "HOME", s.Home))
			s.write("driver.txt", "version 1")
			_, err := s.Host.Root().Run(s.t.Context(), "mknod", "-m", "600", "/run/closed", "c", "1", "3")
			check(s.t, err)
			s.fails("sed s/=one/=two/ kelp.yaml | kelp up --config -", "cdi.devices", "example.com/gadget=two", "example.com/gadget=unlisted")
			s.fails("sed s/=one/=closed/ kelp.yaml | kelp up --config -", "may not open /run/closed", "ask the admin")
		},
	})
	pods := func(s terminal) {
		s.createPod("confined", `containers:
- {name: open, image: registry.test/toolbox:1}
- {name: default, image: registry.test/toolbox:1, securityContext: {seccompProfile: {type: RuntimeDefault}}}
- {name: local, image: registry.test/toolbox:1, securityContext: {seccompProfile: {type: Localhost, localhostProfile: no-mkdir.json}}}`)
		s.createPod("gadget", gadgetPod)
		s.await("--for=condition=Ready pod/confined pod/gadget")

		s.run("kubectl exec confined -c open -- unshare -U mkdir /tmp/new")
		s.fails("kubectl exec confined -c default -- unshare -U true", "Operation not permitted")
		s.fails("kubectl exec confined -c local -- mkdir /tmp/new", "Operation not permitted")

		s.equals("kubectl exec gadget -- sh -c 'head -c 2 /dev/gadget0 | xxd -p; echo $GADGET_DRIVER; cat /opt/driver.txt'", "0000\n1\nversion 1")
		s.fails("kubectl exec confined -c open -- ls /dev/gadget0", "No such file")
	}

	s.step("seccomp and CDI", pods)
	s.step("only what the device needs enters the node", func(s terminal) {
		s.fails("kelp shell -- ls /dev/gadget1", "No such file")
		s.prints("kelp shell -- grep ' /usr ' /proc/self/mountinfo", " ro,")
	})
	s.step("sysctls", func(s terminal) {
		s.createPod("untunable", tunedPod)
		s.startPodSpec("tuned", `securityContext:
  sysctls: [{name: net.core.somaxconn, value: "777"}, {name: kernel.msgmax, value: "4000"}, {name: kernel.shm_rmid_forced, value: "1"}]
`+idleContainer)
		s.equals("kubectl exec tuned -- sysctl -n net.core.somaxconn kernel.msgmax kernel.shm_rmid_forced", "777\n4000\n1")
		s.awaitEvent("untunable", "net.ipv4.ping_group_range cannot be set here", "sysctls.dropUnsupported")
	})
	s.step("FUSE from one pod to another", func(s terminal) {
		s.createPod("driver", `containers:
- name: main
  image: registry.test/bindfs:1
  command: [sh, -ec, "mkdir -p /store /shared/fs; echo served >/store/file; exec bindfs -f /store /shared/fs"]
  securityContext: {privileged: true}
  volumeMounts: [{name: shared, mountPath: /shared, mountPropagation: Bidirectional}]
volumes: [{name: shared, hostPath: {path: /mnt/fuse, type: DirectoryOrCreate}}]`)
		s.startPodSpec("reader", `containers:
- name: main
  image: registry.test/toolbox:1
  securityContext: {runAsUser: 1000}
  volumeMounts: [{name: shared, mountPath: /shared, mountPropagation: HostToContainer}]
volumes: [{name: shared, hostPath: {path: /mnt/fuse, type: DirectoryOrCreate}}]`)
		s.eventually("kubectl exec reader -- sh -c 'cat /shared/fs/file; grep /shared/fs /proc/mounts'", "served", " fuse")
	})

	// One device stays with its pod, and the other's pod is gone when the node stops.
	s.startPodSpec("holder", gadgetPod)
	s.run(`kubectl delete pods -l run!=holder --grace-period 1
		kelp down
		printf 'runtime: crun\nsysctls: {dropUnsupported: true}\n' >>kelp.yaml`)
	s.run(upCommand + " --config kelp.yaml")
	s.step("the same with crun", func(s terminal) {
		pods(s)
		s.await("--for=condition=Ready pod/holder")
		s.run("kubectl exec holder -- test -c /dev/gadget0")
		s.checkContainerMetrics(map[string]string{"measured": ""})
		// Each runtime keeps its state in a file of its own name.
		s.equals("kelp shell -- sh -c 'ls /run/containerd/runc/k8s.io/*' | grep -xE 'status|state.json' | sort -u", "status")
	})
	s.step("sysctls dropped", func(s terminal) {
		r := s.try(`kubectl apply -f - <<<"$1"`, "apiVersion: v1\nkind: Pod\nmetadata: {name: tuned}\nspec:\n  "+strings.ReplaceAll(tunedPod, "\n", "\n  "))
		if !strings.Contains(r.stderr, `Warning: dropped the sysctl "net.ipv4.ping_group_range"`) {
			s.t.Errorf("%v\nwant a warning", r)
		}
		s.await("--for=condition=Ready pod/tuned")
		s.equals("kubectl exec tuned -- sysctl -n net.ipv4.tcp_keepalive_time", "123")
	})
}
