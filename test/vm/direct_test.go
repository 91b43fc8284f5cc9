//go:build vm

package vm

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"kelp/test/images"
)

// outsideHost is a network namespace in the guest, with an SSH server, which greets whoever connects.
const outsideHost = `
ip netns add outside
ip link add to-outside type veth peer eth0 netns outside
ip address add 192.0.2.1/24 dev to-outside
ip link set to-outside up
ip -n outside address add 192.0.2.2/24 dev eth0
ip -n outside link set eth0 up
ip netns exec outside /usr/sbin/sshd -o PidFile=/run/outside.pid`

// TestSealedSockets has a kernel with the TLS layer, which a test host may lack.
func TestSealedSockets(t *testing.T) {
	const image = "localhost/python:1"
	root := asRoot(t)
	root.run("modprobe tls" + outsideHost)
	defer root.run("kill $(cat /run/outside.pid); ip netns delete outside")
	s := newUser(root, "dee")
	s.run("echo '{apiVersion: kelp/v1, network: {directSockets: true, publishAddress: 0.0.0.0}}' | " + up + " --nodes 2 --config -")
	s.run("kelp status >status; grep 'not encrypted' status; ! grep -e 'not sealed' -e 'no direct sockets' status")
	archive, err := images.Python.Archive(t.Context(), images.DockerArchive, image)
	check(t, err)
	s.feed(archive, "kelp image load -")

	k := s.kube()
	script, err := os.ReadFile("../e2e/testdata/sockets.py")
	check(t, err)
	k.apply(fmt.Sprintf("{apiVersion: v1, kind: ConfigMap, metadata: {name: script}, data: {sockets.py: %q}}", script))
	const python = `{apiVersion: v1, kind: Pod, metadata: {name: %s, annotations: {kelp/direct-sockets: "%v"}}, spec: {nodeName: %s,
		volumes: [{name: script, configMap: {name: script}}, {name: shared, hostPath: {path: /run/shared, type: DirectoryOrCreate}}],
		containers: [{name: python, image: "` + image + `", command: [python3, /script/sockets.py, serve],
			volumeMounts: [{name: script, mountPath: /script}, {name: shared, mountPath: /shared}], %s}]}}`
	k.apply(fmt.Sprintf(python, "near", true, "kelp", "ports: [{containerPort: 9000, hostPort: 9000}]"))
	k.apply(fmt.Sprintf(python, "far", true, "kelp-2", ""))
	k.apply(fmt.Sprintf(python, "plain", false, "kelp", "securityContext: {privileged: true}"))
	for _, name := range []string{"near", "far", "plain"} {
		k.eventually("kubectl logs "+name, "listening")
	}
	sockets := func(pod, args string) string { return in(pod, "python3 /script/sockets.py "+args) }

	step(s, k, "outward, published and between nodes", func(_ login, k kube) {
		k.eventually(sockets("near", "call 192.0.2.2 22 epoll"), "direct ", "OpenSSH")
		root.eventually("ip netns exec outside bash -c 'head -n 1 </dev/tcp/192.0.2.1/9000'", "direct ", "192.0.2.2")
		far := k.run("kubectl get pod far -o jsonpath={.status.podIP}")
		k.eventually(sockets("near", "call "+far+" 9000"), "| direct ")
		k.run(sockets("near", "storm "+far+" 9000"), "100 mostly direct")
	})
	step(s, k, "no holder makes another connection", func(_ login, k kube) {
		// An SSH server listens at each: the host's loopback, its address, and the socket's own peer.
		const targets = " 7201 127.0.0.1:22 192.0.2.1:22 192.0.2.2:22"
		k.run(sockets("near", "misuse_own 192.0.2.2 22"+targets), "io_uring -1 ENOSYS", "connections 0")
		// The privileged pod's calls pass no filter of the shim's, so only the seal stops them.
		out := k.run(sockets("plain", "misuse_given"+targets)+" & until "+in("plain", "test -S /shared/holder")+"; do sleep 1; done; "+
			sockets("near", "give 192.0.2.2 22")+"; wait $!", "connections 0")
		if strings.Contains(out, "listen done") {
			k.t.Errorf("the holder could listen:\n%s", out)
		}
	})
	s.run("kelp delete --yes")
}
