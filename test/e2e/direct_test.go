//go:build e2e

package e2e

import (
	_ "embed"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"kelp/test/images"
	"kelp/test/testhost"
)

//go:embed testdata/sockets.py
var socketsScript string

const (
	directConfig = "network:\n  directSockets: true\n  allowUnsealedSockets: true\n  dualStack: true\n  publishAddress: '::'\n"
	asksDirect   = `{kelp/direct-sockets: "true"}`
)

// directLab is a cluster of two hosts, of which the second has a single ID, and a host outside it.
type directLab struct {
	terminal
	worker  terminal
	outside *testhost.Host
}

// addPod starts a pod with sockets.py, whose server it runs. more is YAML for its container.
func (l directLab) addPod(name, node, annotations, more string) {
	l.t.Helper()
	l.apply(fmt.Sprintf(`{apiVersion: v1, kind: Pod, metadata: {name: %s, labels: {run: %[1]s}, annotations: %s}, spec: {nodeName: %s,
		volumes: [{name: script, configMap: {name: script}}, {name: shared, hostPath: {path: /run/shared, type: DirectoryOrCreate}}],
		containers: [{name: python, image: "registry.test/python:1", command: [python3, /script/sockets.py, serve],
			volumeMounts: [{name: script, mountPath: /script}, {name: shared, mountPath: /shared}], %s}]}}`, name, annotations, node, more))
}

// inPod is the command that runs a function of sockets.py.
func inPod(pod string, args ...any) string {
	return "kubectl exec " + pod + " -- python3 /script/sockets.py " + strings.TrimSpace(fmt.Sprintln(args...))
}

func (l directLab) step(name string, f func(directLab)) {
	l.terminal.step(name, func(s terminal) { f(directLab{s, l.worker.in(s.t), l.outside}) })
}

func TestDirectSockets(t *testing.T) {
	t.Parallel()
	check(t, reg.Push(t.Context(), images.Python))
	l := directLab{terminal: newFirstHost(t, clusterSpec{config: directConfig}), outside: newHost(t)}
	l.worker = l.addWorker("bob", clusterSpec{user: testhost.UserOptions{SubIDs: testhost.NoSubIDs}, config: directConfig})
	serveNet(t, l.outside)
	l.prints("kelp status", "not encrypted", "/TCP")
	l.run(`kubectl create configmap script --from-literal sockets.py="$1"`, socketsScript)
	far := l.worker.Host.Name
	l.addPod("near", "kelp", asksDirect, "ports: [{containerPort: 9000, hostPort: 9000}]")
	l.addPod("far", far, asksDirect, "ports: [{containerPort: 9000, hostPort: 9000}]")
	l.addPod("plain", "kelp", "{}", "securityContext: {privileged: true}")
	for _, pod := range []string{"near", "far", "plain"} {
		l.eventually("kubectl logs "+pod, "listening")
	}
	l.apply(`{apiVersion: v1, kind: Service, metadata: {name: far}, spec: {type: NodePort, selector: {run: far}, ports: [{port: 80, targetPort: 9000, nodePort: 30900}]}}`)

	l.step("outward", directOutward)
	l.step("on published ports", directPublished)
	l.step("between hosts", directBetweenHosts)
	l.step("Go and nginx", directServers)
	l.step("the rules decide", directRules)
	l.step("holders", directHolders)
	l.step("a pod that cannot have them is told so", func(l directLab) {
		l.apply(`{apiVersion: v1, kind: Pod, metadata: {name: hosted, annotations: ` + asksDirect + `}, spec: {hostNetwork: true, containers: [{name: c, image: "registry.test/toolbox:1"}]}}`)
		l.awaitEvent("hosted", "NoDirectSockets", "hostNetwork")
		l.await("--for=condition=Ready pod/hosted")
	})
	l.step("the default", directDefault)
}

// A connection that takes long to open stays an ordinary one, so these tests wait for a direct one.

func directOutward(l directLab) {
	for pod, host := range map[string]*testhost.Host{"near": l.Host, "far": l.worker.Host} {
		for i, own := range l.netAddrs("pod/"+pod, ".status.podIPs[*].ip") {
			to := hostAddrs(l.outside)[i]
			seen := fmt.Sprint(own, " ", to, " | ", l.outside.Name, " ", hostAddrs(host)[i])
			l.eventually(inPod(pod, "call", to, netWhoamiPort, "blocking"), "direct "+seen)
			l.eventually(inPod(pod, "call", to, netWhoamiPort, "epoll"), "direct "+seen)
			if i == 0 {
				l.equals(inPod(pod, "call", to, netWhoamiPort, "watched"), "ordinary "+seen)
				l.equals(inPod(pod, "call", to, netWhoamiPort, "copied"), "ordinary "+seen)
				l.fails(inPod(pod, "call", to, 9, "blocking"), "ECONNREFUSED")
			}
		}
	}
	l.prints(inPod("plain", "call", l.outside.IPv4, netWhoamiPort), "ordinary ")
}

// awaitGreeting waits until the first line from a port is as wanted.
func awaitGreeting(t *testing.T, from netPlace, to netip.Addr, port int, want string) {
	t.Helper()
	waitFor(t, func() error {
		if got, err := netAsk(from, "tcp", to, port, 10*time.Second); !strings.HasPrefix(got, want) {
			return fmt.Errorf("%s port %d says %q, %v; want %q", to, port, got, err, want)
		}
		return nil
	})
}

func directPublished(l directLab) {
	for pod, host := range map[string]*testhost.Host{"near": l.Host, "far": l.worker.Host} {
		own := l.netAddrs("pod/"+pod, ".status.podIPs[*].ip")
		awaitGreeting(l.t, l.outside, host.IPv4, 9000, fmt.Sprint("direct ::ffff:", own[0], " ::ffff:", l.outside.IPv4))
		awaitGreeting(l.t, l.outside, host.IPv6, 9000, fmt.Sprint("direct ", own[1], " ", l.outside.IPv6))
	}
	awaitGreeting(l.t, l.outside, l.worker.Host.IPv4, 30900, "direct ")
	// This host's node passes the connection on to the pod's.
	awaitGreeting(l.t, l.outside, l.Host.IPv4, 30900, "ordinary ")
}

func directBetweenHosts(l directLab) {
	near, far := l.netAddrs("pod/near", ".status.podIPs[*].ip"), l.netAddrs("pod/far", ".status.podIPs[*].ip")
	service := l.netAddrs("service/far", ".spec.clusterIP")[0]
	l.eventually(inPod("near", "call", far[0], 9000), fmt.Sprint("direct ", near[0], " ", far[0], " | direct ::ffff:", far[0], " ::ffff:", near[0]))
	l.eventually(inPod("far", "call", near[1], 9000, "epoll"), fmt.Sprint("direct ", far[1], " ", near[1], " | direct ", near[1], " ", far[1]))
	l.eventually(inPod("near", "call", service, 80), fmt.Sprint("direct ", near[0], " ", service, " | direct "))
	l.prints(inPod("near", "call", far[0], 9000, "watched"), "ordinary ", "| ordinary ")
	l.prints(inPod("plain", "call", far[0], 9000), "ordinary ", "| ordinary ")
	l.prints(inPod("far", "call", l.podIP("plain"), 9000), "ordinary ", "| ordinary ")
	l.prints(inPod("near", "storm", far[0], 9000), "100 mostly ")
	l.prints(inPod("far", "storm", near[0], 9000), "100 mostly ")

	// A server may accept long after the connection was made, or close its port instead.
	waiting := func() (client job) {
		waitFor(l.t, func() error {
			if client = l.start(inPod("near", "hold", far[0], 9001)); client.await("\n") != "direct\n" {
				l.run(inPod("far", "tell", "SIGUSR1"))
				return fmt.Errorf("the client says %q", client.output())
			}
			return nil
		})
		return client
	}
	first, second := waiting(), waiting()
	time.Sleep(3 * time.Second) // The shim looks for abandoned connections each second.
	l.run(inPod("far", "tell", "SIGUSR1"))
	first.await("direct\ndirect " + far[0].String())
	l.run(inPod("far", "tell", "SIGUSR2"))
	second.await("ECONNRESET")

	busy := l.start(inPod("far", "serve_late", 9002, 8))
	busy.await("listening")
	l.equals(inPod("near", "crowd", far[0], 9002, 8), "8")

	// A stranger who claims to be a pod gets no answer.
	var status struct {
		Member struct{ Endpoint netip.AddrPort }
	}
	l.worker.decode("kelp status -o json", &status)
	stranger := netConnect(l.t, l.outside, "tcp", l.worker.Host.IPv4, int(status.Member.Endpoint.Port())+1)
	from, to := near[0].As16(), far[0].As16()
	_, err := stranger.Write(slices.Concat(make([]byte, 16), from[:], []byte{0x80, 0}, to[:], []byte{9000 >> 8, 9000 & 0xff}, make([]byte, 32)))
	check(l.t, err)
	if heard, _ := io.ReadAll(stranger); !strings.HasPrefix(string(heard), "kelp direct") || len(heard) != len("kelp direct 1\n")+16 {
		l.t.Errorf("a stranger heard %q", heard)
	}
}

// awaitHolder waits until a new connection to a published port belongs to the named program alone, and answers a request.
func (l directLab) awaitHolder(host *testhost.Host, port int, program string) {
	l.t.Helper()
	waitFor(l.t, func() error {
		conn, err := netDial(l.outside, "tcp", host.IPv4, port, 20*time.Second)
		if err != nil {
			return err
		}
		defer conn.Close()
		_, _ = io.WriteString(conn, "GET / HTTP/1.1\r\nHost: test\r\n\r\n")
		status := make([]byte, len("HTTP/1.1"))
		if _, err := io.ReadFull(conn, status); err != nil {
			return err
		}
		holders := asRoot(l.t, host).run("ss -tnpH dst " + conn.LocalAddr().String())
		if string(status) != "HTTP/1.1" || !strings.Contains(holders, `users:(("`+program+`"`) || strings.Contains(holders, "kelp") {
			return fmt.Errorf("%q came over %s", status, holders)
		}
		return nil
	})
}

func directServers(l directLab) {
	for node, host := range map[string]*testhost.Host{"kelp": l.Host, l.worker.Host.Name: l.worker.Host} {
		l.apply(fmt.Sprintf(`{apiVersion: v1, kind: Pod, metadata: {name: on-%s, annotations: %s}, spec: {nodeName: %[1]s, hostUsers: %[3]v,
			securityContext: {seccompProfile: {type: RuntimeDefault}}, containers: [
			{name: go, image: "registry.test/server:1", securityContext: {runAsUser: 1000}, ports: [{containerPort: 8080, hostPort: 9080}]},
			{name: nginx, image: "registry.test/nginx:1", ports: [{containerPort: 80, hostPort: 9081}]}]}}`, node, asksDirect, node != "kelp"))
		l.awaitHolder(host, 9080, "server")
		l.awaitHolder(host, 9081, "nginx")
	}
	other := l.podIP("on-" + l.worker.Host.Name)
	l.equals("kubectl exec on-kelp -c go -- server get http://"+other+":8080", "200 OK")
	l.prints("kubectl exec on-kelp -c go -- wget -qO- "+other+":8080", " "+l.podIP("on-kelp"))
}

func directRules(l directLab) {
	outward, across := inPod("near", "call", l.outside.IPv4, netWhoamiPort), inPod("near", "call", l.podIP("far"), 9000)
	const soon = "timeout 3 "
	l.apply(`{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: closed}, spec: {podSelector: {matchLabels: {run: far}}, policyTypes: [Ingress, Egress]}}`)
	l.eventually("! " + soon + across)
	l.fails(soon + inPod("far", "call", l.outside.IPv4, netWhoamiPort))
	if got, err := netAsk(l.outside, "tcp", l.worker.Host.IPv4, 9000, 2*time.Second); err == nil {
		l.t.Errorf("a published port that a policy closes says %q", got)
	}
	l.run("kubectl delete networkpolicy closed")
	l.eventually(across, "direct ")

	var open job
	waitFor(l.t, func() error {
		if open = l.start(inPod("near", "hold", l.outside.IPv4, netEchoPort)); open.await("\n") != "direct\n" {
			return fmt.Errorf("the client says %q", open.output())
		}
		return nil
	})
	l.run(fmt.Sprintf("echo '  denyEgress: [%s/32]' >>kelp.yaml; %s --config kelp.yaml --advertise-address %s", l.outside.IPv4, upCommand, l.Host.IPv4))
	open.await("ended")
	l.fails(outward)
}

// directHolders aims a direct socket at the host's loopback, at its address, at a denied host and at its own peer.
func directHolders(l directLab) {
	allowed := newHost(l.t)
	serveNet(l.t, allowed)
	var reached atomic.Int32
	for _, h := range []*testhost.Host{l.Host, l.outside} {
		serveNetTCP(l.t, h, "", 7200, func(*net.TCPConn) { reached.Add(1) })
	}
	const ownPort = 7201
	targets := fmt.Sprintf("127.0.0.1:7200 %s:7200 %s:7200 %s:%d", l.Host.IPv4, l.outside.IPv4, allowed.IPv4, netEchoPort)
	l.prints(inPod("near", "misuse_own", allowed.IPv4, netEchoPort, ownPort, targets),
		"io_uring -1 ENOSYS\n", "listen EINVAL", "connections 0")
	if reached.Load() > 0 {
		l.t.Fatal("a pod has made another connection")
	}

	// The privileged pod's calls pass no filter of the shim's, as those of the node's root do not.
	holder := l.start(inPod("plain", "misuse_given", ownPort, targets))
	holder.await("waiting")
	l.run(inPod("near", "give", allowed.IPv4, netEchoPort))
	if _, port, listens := strings.Cut(holder.await("\nlisten "), "listening at "); listens {
		number, _ := strconv.Atoi(strings.Fields(port)[0])
		_, _ = netAsk(l.Host, "tcp", netLoopback, number, time.Second) // The holder says whether it got through.
	}
	holder.wait()
	if isSealed := !strings.Contains(l.run("kelp status"), "not sealed"); isSealed != strings.Contains(holder.output(), "connections 0") || isSealed != (reached.Load() == 0) {
		l.t.Errorf("kelp status calls the sockets sealed: %v; and the holder says:\n%s", isSealed, holder.output())
	}
}

// By default a pod has a sealed socket or none, whatever the kernel can do.
func directDefault(l directLab) {
	l.run("sed -i /allowUnsealedSockets/d kelp.yaml; kubectl delete pods --all --now; kelp down --now")
	l.run(upCommand + " --config kelp.yaml --advertise-address " + l.Host.IPv4.String())
	l.addPod("near", "kelp", asksDirect, "")
	l.eventually("kubectl logs near", "listening")
	status := l.run("kelp status")
	switch call := inPod("near", "call", l.worker.Host.IPv4, netWhoamiPort); {
	case strings.Contains(status, "not sealed"):
		l.t.Errorf("sockets go unsealed by default:\n%s", status)
	case strings.Contains(status, "no direct sockets"):
		serveNet(l.t, l.worker.Host)
		l.prints("kelp status", "modprobe tls", "allowUnsealedSockets")
		l.awaitEvent("near", "NoDirectSockets", "kelp status")
		l.prints(call, "ordinary ")
	default:
		serveNet(l.t, l.worker.Host)
		l.eventually(call, "direct ")
	}
}
