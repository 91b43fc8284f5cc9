//go:build e2e

package e2e

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"kelp/test/testhost"
)

// TestMesh uses the network between two nodes, and then disturbs it.
func TestMesh(t *testing.T) {
	t.Parallel()
	published := clusterSpec{flags: "--publish-address 0.0.0.0"}
	ann := newFirstHost(t, clusterSpec{flags: published.flags, config: "network: {dualStack: true}\n"})
	bob := ann.addWorker("bob", published)
	bobs, outside := bob.Host.Name, newHost(t)
	here := ann.startNetPodsOn(ann, "kelp", "here", "stranger")
	near, stranger, far := here[0], here[1], ann.startNetPodsOn(bob, bobs, "there")[0]
	ann.netService("there", "there", 7080, "type: LoadBalancer, externalTrafficPolicy: Local")
	clusterIPs := ann.netAddrs("service there", ".spec.clusterIPs[*]")

	ann.step("pods and Services see each other's own addresses", func(ann terminal) {
		for i := range far.addrs {
			awaitAnswer(ann.t, near, far.addrs[i], netWhoamiPort, "there", near.addrs[i])
			awaitAnswer(ann.t, far, near.addrs[i], netWhoamiPort, "here", far.addrs[i])
			awaitAnswer(ann.t, near, clusterIPs[i], 7080, "there", near.addrs[i])
			check(ann.t, netEcho(netConnect(ann.t, near, "tcp", far.addrs[i], netEchoPort), 8<<20))
			check(ann.t, netEcho(netConnect(ann.t, far, "udp", near.addrs[i], netEchoPort), 60000))
		}
		ann.eventually("kubectl exec here -- ping -c 1 -W 5 -s 5000 " + far.addrs[0].String())
		ann.prints("kelp status", bobs, bob.Host.IPv4.String())
		ann.eventually("kelp status -o json | jq -c '.peers[] | [.name, .mtu, has(\"lastHandshake\")]'", fmt.Sprintf(`[%q,1500,true]`, bobs))
	})
	ann.step("a worker's pod has DNS, the API and its own host's way out", func(ann terminal) {
		if got := ann.netLookup("there", "a", "there.default.svc.cluster.local"); got != clusterIPs[0] {
			ann.t.Errorf("the Service resolves to %s", got)
		}
		ann.eventually("kubectl exec there -- server get https://kubernetes.default/version", "200")
		serveNet(ann.t, outside)
		awaitAnswer(ann.t, far, ann.netLookup("there", "a", outside.DNSName()), netWhoamiPort, outside.Name, bob.Host.IPv4)
	})
	ann.step("every host has the node ports and the balancer", func(ann terminal) {
		ann.apply(`{apiVersion: v1, kind: Service, metadata: {name: local}, spec: {type: NodePort, externalTrafficPolicy: Local, selector: {run: there},
			ports: [{name: tcp, port: 7008, nodePort: 30008}, {name: udp, port: 7008, nodePort: 30008, protocol: UDP}]}}`)
		ann.apply(`{apiVersion: v1, kind: Service, metadata: {name: any}, spec: {type: NodePort, selector: {run: here},
			ports: [{name: tcp, port: 7008, nodePort: 30009}, {name: udp, port: 7008, nodePort: 30009, protocol: UDP}]}}`)
		awaitAnswer(ann.t, outside, ann.Host.IPv4, 7080, "there", anyClient)
		ann.awaitEvent("there", "ClientAddressLost", "runs on the node kelp")
		awaitAnswer(ann.t, outside, bob.Host.IPv4, 7080, "there", outside.IPv4)
		awaitAnswer(ann.t, outside, bob.Host.IPv4, 30009, "here", anyClient)
		awaitAnswer(ann.t, outside, bob.Host.IPv4, 30008, "there", outside.IPv4)
		check(ann.t, droppedBehindPort.check(netProbe{outside, ann.Host.IPv4, 30008}, netProbe{outside, bob.Host.IPv4, 30008}))
	})
	ann.step("policies hold across nodes", func(ann terminal) {
		ann.netPolicy("there", `podSelector: {matchLabels: {run: there}}, policyTypes: [Ingress, Egress],
			ingress: [{from: [{podSelector: {matchLabels: {run: here}}}]}], egress: [{to: [{podSelector: {matchLabels: {run: here}}}]}]`)
		waitFor(ann.t, func() error {
			return errors.Join(netDenied(dropped, stranger, near, netWhoamiPort, far.addrs...), netDenied(dropped, far, near, netWhoamiPort, stranger.addrs...))
		})
		for i := range far.addrs {
			awaitAnswer(ann.t, near, clusterIPs[i], 7080, "there", near.addrs[i])
			awaitAnswer(ann.t, far, near.addrs[i], netWhoamiPort, "here", far.addrs[i])
		}
		ann.run("kubectl delete networkpolicy there")
		awaitAnswer(ann.t, stranger, far.addrs[0], netWhoamiPort, "there", anyClient)
	})
	ann.step("the wire has no plain text", func(ann terminal) {
		const secret, open = "a secret of two pods", "said in the open"
		wire := captureOn(ann.t, bob.Host)
		say := func(from netPlace, network string, to netip.Addr, text string) {
			c := netConnect(ann.t, from, network, to, netEchoPort)
			_, err := io.WriteString(c, text)
			check(ann.t, err)
			_, err = io.ReadFull(c, make([]byte, len(text)))
			check(ann.t, err)
		}
		text := strings.Repeat(secret, 500)
		for _, network := range netTransports {
			say(near, network, far.addrs[0], text)
			say(far, network, near.addrs[1], text)
		}
		// This one shows that the capture would find text, and that it has caught up.
		serveNet(ann.t, outside)
		say(far, "tcp", outside.IPv4, open)
		waitFor(ann.t, func() error {
			if !bytes.Contains(wire(), []byte(open)) {
				return errors.New("the capture lacks what was sent in the open")
			}
			return nil
		})
		if all := wire(); len(all) < 8*len(text) || bytes.Contains(all, []byte(secret)) {
			ann.t.Errorf("the capture has %d bytes, and the secret %d times", len(all), bytes.Count(all, []byte(secret)))
		}
	})

	lasting := netConnect(t, near, "tcp", far.addrs[0], netEchoPort)
	ann.step("a small path MTU", func(ann terminal) {
		for from, to := range map[*testhost.Host]*testhost.Host{ann.Host: bob.Host, bob.Host: ann.Host} {
			asRoot(ann.t, from).run(`ip route add "$1" dev eth0 mtu 1200`, to.IPv4.String())
		}
		check(ann.t, netEcho(lasting, 4<<20))
		ann.eventually("kelp status -o json | jq .peers[0].mtu", "1200")
		check(ann.t, netEcho(netConnect(ann.t, far, "tcp", near.addrs[1], netEchoPort), 4<<20))
	})
	ann.step("the worker's host changes its address", func(ann terminal) {
		// Another host gives up its address, so that no other test can have it.
		moved := newHost(ann.t)
		asRoot(ann.t, moved).run("ip -4 address flush dev eth0")
		asRoot(ann.t, bob.Host).run(`ip -4 address flush dev eth0; ip address add "$1"/24 dev eth0`, moved.IPv4.String())
		ann.eventually(fmt.Sprintf("kubectl get node %s -o jsonpath='{.metadata.annotations.kelp/endpoint}'", bobs), moved.IPv4.String()+":")
		check(ann.t, netEcho(lasting, 1<<20))
		ann.eventually("kubectl exec there -- hostname", "there")
	})
}

// captureOn records what crosses a test host's links until the test ends. The
// function that it returns gives all so far.
func captureOn(t *testing.T, h *testhost.Host) func() []byte {
	t.Helper()
	var fd int
	check(t, h.Do(func() (err error) {
		all := binary.NativeEndian.Uint16([]byte{0, unix.ETH_P_ALL})
		fd, err = unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, int(all))
		return err
	}))
	socket := os.NewFile(uintptr(fd), "capture")
	t.Cleanup(func() { socket.Close() })
	check(t, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 16<<20))
	var mu sync.Mutex
	var seen []byte
	go func() {
		frame := make([]byte, 1<<17)
		for n, err := socket.Read(frame); err == nil; n, err = socket.Read(frame) {
			mu.Lock()
			seen = append(seen, frame[:n]...)
			mu.Unlock()
		}
	}()
	return func() []byte {
		mu.Lock()
		defer mu.Unlock()
		return seen
	}
}
