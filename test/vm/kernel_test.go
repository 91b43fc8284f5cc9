//go:build vm

package vm

import (
	"fmt"
	"strings"
	"testing"
)

func service(name, spec string) string {
	return fmt.Sprintf("---\n{apiVersion: v1, kind: Service, metadata: {name: %s}, spec: {%s}}\n", name, spec)
}

// TestStockKernel runs all of kelp on Linux 6.1, with the limits that Debian ships.
func TestStockKernel(t *testing.T) {
	root := asRoot(t)
	root.equals("sysctl -n net.core.wmem_max net.core.rmem_max fs.inotify.max_user_instances kernel.keys.maxkeys | xargs", "212992 212992 128 200")
	s := newUser(root, "kim")
	// Only pods with their own users need more than the usual grant.
	root.run("usermod --add-subuids 1000000-1262143 --add-subgids 1000000-1262143 kim")
	s.run("echo '{apiVersion: kelp/v1, network: {hostLoopbackPorts: [22]}}' | " + up + " --config -")
	s.loadImage()
	k := s.kube()
	k.apply(pod("web", "", "ports: [{containerPort: 8080, hostPort: 18080}]") + pod("client", "", "") + pod("friend", "", "") +
		service("web", "type: NodePort, selector: {run: web}, ports: [{port: 80, targetPort: 8080, nodePort: 30080}]"))
	k.awaitReady("web", "client", "friend")
	const get = "timeout 20 wget -qO- "

	step(s, k, "gVisor", func(s login, k kube) {
		k.apply(pod("boxed", "runtimeClassName: gvisor", "resources: {limits: {cpu: 900m, memory: 256Mi}}"))
		k.awaitReady("boxed")
		s.equals(`cd /sys/fs/cgroup$(cut -d: -f3 /proc/$(pgrep -u kim -f ^runsc-sandbox | head -n 1)/cgroup)/..; cat memory.max cpu.max`,
			fmt.Sprintf("%d\n90000 100000", 256<<20))
		k.run("kubectl delete pod boxed")
		checkKilled(k, pod("greedy", "restartPolicy: Never, runtimeClassName: gvisor",
			"command: [dd, if=/dev/zero, of=/dev/null, bs=512M], resources: {limits: {memory: 128Mi}}"))
	})
	step(s, k, "Services and published ports", func(s login, k kube) {
		k.eventually(in("client", get+"web"), "web ")
		s.eventually("curl -fsS -m 60 127.0.0.1:30080", "web ")
		s.eventually("curl -fsS -m 60 127.0.0.1:18080", "web ")
	})
	step(s, k, "egress to the host, which is closed but for the allowed port", func(s login, k kube) {
		address := s.run("ip -j -4 address show scope global | jq -r '[.[].addr_info[].local // empty][0]'")
		k.eventually(in("client", "echo | nc -w 20 "+address+" 22"), "OpenSSH")
		k.eventually(in("client", "nc -w 20 "+address+" 23 </dev/null 2>&1 || true"), "refused")
		s.eventually("kelp status", "add 23 to network.hostLoopbackPorts")
	})
	step(s, k, "NetworkPolicy", func(_ login, k kube) {
		ip := k.run("kubectl get pod web -o jsonpath={.status.podIP}")
		k.eventually(in("client", get+ip+":8080"), "web ")
		k.apply(`{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: web},
			spec: {podSelector: {matchLabels: {run: web}}, ingress: [{from: [{podSelector: {matchLabels: {run: friend}}}]}]}}`)
		defer k.run("kubectl delete networkpolicy web")
		k.eventually(in("client", "nc -w 20 "+ip+" 8080 </dev/null 2>&1 || true"), "timed out")
		k.eventually(in("friend", get+ip+":8080"), "web ")
	})
	step(s, k, "hostUsers: false", func(_ login, k kube) {
		k.apply(pod("own", "hostUsers: false, volumes: [{name: v, emptyDir: {}}]", limited+", volumeMounts: [{name: v, mountPath: /v}]"))
		k.awaitReady("own")
		k.equals(in("own", `awk '{ print $1, ($2 > 0), $3 }' /proc/self/uid_map; cat /sys/fs/cgroup/memory.max
			touch /v/f /f; stat -Lc %u /v/f /f /bin/sh /etc/hosts /run/secrets/kubernetes.io/serviceaccount/token | xargs`),
			fmt.Sprintf("0 1 65536\n%d\n0 0 0 0 0", 64<<20))
	})
	step(s, k, "10,000 connections", func(s login, _ kube) {
		// Each has carried a request, and is kept alive.
		figures := s.run(`ulimit -n 20000
			for ((i = 0; i < 10000; i++)); do
				exec {c}<>/dev/tcp/127.0.0.1/18080
				printf 'HEAD / HTTP/1.1\r\nHost: web\r\n\r\n' >&$c
				read -rN 12 status <&$c
				[ "$status" = 'HTTP/1.1 200' ]
			done
			ss -Htn state established dport = 18080 | wc -l
			awk '/VmHWM/ { print $2 }' /proc/$(pgrep -u kim -x kelp-agent)/status`)
		var open, kibibytes int
		_, err := fmt.Sscan(figures, &open, &kibibytes)
		check(s.t, err)
		s.t.Logf("with %d connections open, the agent's peak resident memory is %.1f MB", open, float64(kibibytes)*1024/1e6)
		if open < 10000 || kibibytes*1024 >= 100e6 {
			s.t.Error("want 10,000 in under 100 MB")
		}
	})
	step(s, k, "500 Services and a restart of kube-proxy", func(s login, k kube) {
		var manifest strings.Builder
		for i := range 500 {
			manifest.WriteString(service(fmt.Sprintf("s%d", i), "selector: {run: web}, ports: [{port: 80, targetPort: 8080}]"))
		}
		k.apply(manifest.String())
		const count = "kelp shell -- nft list map ip kube-proxy service-ips | grep -cE 'default/s[0-9]+/'"
		s.eventually(count, "500")
		// With the table gone, only one transaction with all of them brings it back.
		s.run("kelp shell -- nft delete table ip kube-proxy")
		restart(s, "node")
		s.eventually(count, "500")
		k.eventually(in("client", get+"s0 && "+get+"s499"), "web ")
	})
	step(s, k, "250 containers", func(s login, k kube) {
		var containers []string
		for c := range 10 {
			containers = append(containers, fmt.Sprintf("{name: c%d, image: %q, command: [sleep, 1d]}", c, serverImage))
		}
		// On one slow CPU, pods that start together outlast the kubelet's two minutes for a call.
		for p := range 25 {
			k.apply(fmt.Sprintf("{apiVersion: v1, kind: Pod, metadata: {name: many-%d}, spec: {enableServiceLinks: false, containers: [%s]}}",
				p, strings.Join(containers, ", ")))
			k.eventually(fmt.Sprintf("kubectl wait --for condition=Ready --timeout 5m pod/many-%d", p))
			k.t.Logf("%d containers run", 10*(p+1))
		}
		s.equals("pgrep -c -u kim -fx 'sleep 1d'", "250")
		// The user's other programs need some of the 128 inotify instances and 200 keys.
		s.t.Log(s.run(`inotify=$(kelp shell -- sh -c 'ls -l /proc/[0-9]*/fd 2>/dev/null | grep -c inotify')
			keys=$(awk -F '[ :/]+' -v uid=$UID '$2 == uid { print $6 }' /proc/key-users)
			pipe=$(perl -e 'pipe(R, W); print fcntl(W, 1032, 0)') # F_GETPIPE_SZ
			echo "$inotify inotify instances, $keys keys; a new pipe holds $pipe bytes"
			[ $inotify -lt 32 ]; [ $keys -lt 32 ]`))
		s.run("curl -fsS -m 600 127.0.0.1:18080", "web ")
		checkOOM(k)
	})
	s.run("kelp delete --yes")
	s.eventually("pgrep -u kim 'kelp|pause|sleep' || echo pgrep ended with $?", "pgrep ended with 1")
}

// TestRefusals throws the switches with which an admin forbids namespaces.
func TestRefusals(t *testing.T) {
	root := asRoot(t)
	s := newUser(root, "ray")
	for _, name := range []string{"kernel.unprivileged_userns_clone", "user.max_user_namespaces", "user.max_net_namespaces"} {
		func() {
			defer root.run("sysctl " + name + "=" + root.run("sysctl -n "+name))
			root.run("sysctl " + name + "=0")
			s.fails("kelp doctor", name+"=")
			s.fails("kelp up", name+"=")
		}()
	}
	s.equals("kelp list -o json | jq length", "0")
}
