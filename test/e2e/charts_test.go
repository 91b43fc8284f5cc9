//go:build e2e

package e2e

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
)

func TestTheNodeHasWhatChartsExpect(t *testing.T) {
	t.Parallel()
	s := newCluster(t, clusterSpec{flags: "--nodes 2", prepare: func(s terminal) { check(s.t, s.Host.OfferTun(s.t.Context())) }})

	s.step("time zones", func(s terminal) {
		s.apply(`{apiVersion: batch/v1, kind: CronJob, metadata: {name: tz}, spec: {schedule: "0 9 * * *", timeZone: Europe/Berlin,
			jobTemplate: {spec: {template: {spec: {restartPolicy: Never, containers: [{name: c, image: registry.test/toolbox:1}]}}}}}}`)
	})

	s.step("hostPaths that must exist", func(s terminal) {
		var volumes, mounts []string
		for i, entry := range []string{
			"/etc/machine-id File", "/etc/localtime File", "/etc/os-release File", "/etc/passwd File", "/etc/ssl/certs Directory", "/usr/share/zoneinfo Directory",
			"/proc Directory", "/sys Directory", "/ Directory", "/var/log/pods Directory", "/var/log/containers Directory", "/opt/cni/bin Directory", "/etc/cni/net.d Directory",
			"/var/lib/kubelet/pods Directory", "/var/lib/kubelet/plugins Directory", "/var/lib/kubelet/plugins_registry Directory", "/var/lib/kubelet/device-plugins Directory",
			"/var/lib/kubelet/pod-resources Directory", "/var/run/netns DirectoryOrCreate", "/run/containerd/containerd.sock Socket", "/dev/net/tun CharDevice",
		} {
			path, kind, _ := strings.Cut(entry, " ")
			volumes = append(volumes, fmt.Sprintf("{name: v%d, hostPath: {path: %s, type: %s}}", i, path, kind))
			mounts = append(mounts, fmt.Sprintf("{name: v%d, mountPath: /host/%[1]d, readOnly: true, mountPropagation: HostToContainer}", i))
		}
		s.startPodSpec("agent", fmt.Sprintf("hostPID: true\nvolumes: [%s]\ncontainers: [{name: c, image: registry.test/toolbox:1, volumeMounts: [%s]}]",
			strings.Join(volumes, ", "), strings.Join(mounts, ", ")))
		s.equals("kubectl exec agent -- head -c 4 /host/5/Europe/Berlin", "TZif")
		s.equals("kubectl exec agent -- pidof kubelet | wc -w", "1")
		s.equals("kubectl get events --field-selector involvedObject.name=agent,type=Warning -o name", "")
		s.startPodSpec("vpn", "containers: [{name: c, image: registry.test/toolbox:1, securityContext: {privileged: true}}]")
		s.prints("kubectl exec vpn -- sh -c 'tunctl -t tap7 && ip link show tap7'", "tap7")
	})

	s.step("what cannot work gets an event", func(s terminal) {
		withPath := func(pod, node, path string) {
			s.createPod(pod, fmt.Sprintf(`nodeName: %s
volumes: [{name: v, hostPath: {path: %q}}]
containers: [{name: c, image: registry.test/toolbox:1, volumeMounts: [{name: v, mountPath: /v}]}]`, node, path))
		}
		withPath("home", "kelp", s.Path("site"))
		s.awaitEvent("home", "NotMounted", "--mount "+s.Path("site"))
		s.run(`kubectl annotate node kelp 'kelp/mounts=["/stale"]'`)
		s.eventually(`echo "<$(kubectl get node kelp -o jsonpath='{.metadata.annotations.kelp/mounts}')>"`, "<>")
		s.createPod("search", `initContainers: [{name: sysctl, image: registry.test/toolbox:1, securityContext: {privileged: true}, command: [sysctl, -w, vm.max_map_count=262144]}]
containers: [{name: c, image: registry.test/toolbox:1}]`)
		s.awaitEvent("search", "HostSysctl", "vm.max_map_count", "ask the admin")
	})

	s.step("the class standard", func(s terminal) {
		s.equals("kubectl get storageclasses -o name", "storageclass.storage.k8s.io/local")
		s.apply(`{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data}, spec: {storageClassName: standard, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}`)
		s.startPodSpec("db", "volumes: [{name: v, persistentVolumeClaim: {claimName: data}}]\ncontainers: [{name: c, image: registry.test/toolbox:1, volumeMounts: [{name: v, mountPath: /v}]}]")
	})

	s.step("conntrack's timeouts", func(s terminal) {
		s.equals("kelp shell -- sh -c 'cd /proc/sys/net/netfilter; cat nf_conntrack_tcp_timeout_close_wait nf_conntrack_tcp_timeout_established'", "3600\n86400")
	})

	s.step("root owns the files of its network", func(s terminal) {
		s.startPodSpec("apart", "hostUsers: false\ncontainers: [{name: c, image: registry.test/toolbox:1}]")
		s.equals("for in in 'kelp shell' 'kubectl exec apart'; do $in -- stat -c %u /sys/class/net/lo/mtu; done", "0\n0")
	})

	s.step("a Service with very many endpoints", func(s terminal) {
		web := s.startNetPods("web")[0]
		s.run(`for service in many:None:9 sticky:ClientIP:3; do
			IFS=: read name affinity slices <<<$service
			jq -n --arg name $name --arg affinity $affinity --argjson slices $slices '{apiVersion: "v1", kind: "List", items: [
				{apiVersion: "v1", kind: "Service", metadata: {name: $name}, spec: {sessionAffinity: $affinity, ports: [{port: 80}]}},
				(range($slices) as $s | {apiVersion: "discovery.k8s.io/v1", kind: "EndpointSlice", addressType: "IPv4", ports: [{name: "", port: 80}],
					metadata: {name: "\($name)-\($s)", labels: {"kubernetes.io/service-name": $name}},
					endpoints: [range(1000) | {addresses: ["10.244.\(100 + $s * 4 + (. / 250 | floor)).\(1 + . % 250)"]}]})]}' | kubectl create -f -
			done`)
		s.eventually(`kelp shell -- nft list table ip kube-proxy | grep -oE 'mod (9000|3000) ' | sort | xargs`, "mod 3000 mod 9000")
		s.netService("small", "web", 80, "")
		awaitAnswer(s.t, web, s.netAddrs("service small", ".spec.clusterIP")[0], 80, "web", netip.Addr{})
		s.run("kubectl delete service many sticky")
	})
}

func TestAJoinersWaitingPodRunsAndHearsOfMissingMounts(t *testing.T) {
	t.Parallel()
	first, second := newUser(t, newHost(t), "ann", ordinary), newUser(t, newHost(t), "bob", ordinary)
	first.reportOnFailure()
	first.run("mkdir results")
	clusterSpec{flags: "--mount results:/results --advertise-address " + first.Host.IPv4.String()}.up(first)
	first.createPod("early", `nodeName: late
restartPolicy: Never
volumes: [{name: v, hostPath: {path: /results/run}}]
containers: [{name: c, image: registry.test/toolbox:1, volumeMounts: [{name: v, mountPath: /v}]}]`)
	clusterSpec{}.configure(second)
	second.run(`kelp join --name late --config kelp.yaml --token-file - <<<"$1"`, first.run("kelp token create"))
	first.await("--for=condition=Ready pod/early")
	first.awaitEvent("early", "NotMounted", "on the node kelp, but not on late", "--mount")
}
