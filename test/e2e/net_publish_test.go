//go:build e2e

package e2e

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"kelp/test/testhost"
)

var (
	netLoopback = netip.MustParseAddr("127.0.0.1")
	anyClient   netip.Addr
)

func (s terminal) nodePort(service string) int {
	s.t.Helper()
	port, err := strconv.Atoi(s.run(`kubectl get service "$1" -o jsonpath='{.spec.ports[0].nodePort}'`, service))
	check(s.t, err)
	return port
}

func netHostPort(port int, more string) string {
	return fmt.Sprintf("{containerPort: 7008, hostPort: %d, %s}, {containerPort: 7008, hostPort: %[1]d, protocol: UDP, %[2]s}", port, more)
}

func TestNetPublishOnLoopback(t *testing.T) {
	t.Parallel()
	s, far := sharedCluster(t), newHost(t)
	s.startNetPods("web " + netHostPort(17001, ""))

	s.step("each kind of port opens", func(s terminal) {
		s.netService("web", "web", 17002, "type: LoadBalancer, externalTrafficPolicy: Local")
		s.awaitEvent("web", "Published", "127.0.0.1:17001", "127.0.0.1:17002")
	})
	ports := []int{17001, 17002, s.nodePort("web")}
	bob := newUser(t, s.Host, "netbob", testhost.UserOptions{SubIDs: testhost.NoSubIDs})
	for _, port := range ports {
		awaitAnswer(t, s, netLoopback, port, "web", anyClient)
		seen, err := netAsk(s, "tcp", netLoopback, port, patience)
		if err != nil || strings.Contains(seen, " 127.") {
			t.Errorf("port %d: a client on the host must not pass for the pod's own loopback: %q, %v", port, seen, err)
		}
		check(t, netDenied(resetAtPort, bob, s, port, netLoopback))
		awaitFailure(t, far, s.Host.IPv4, port, syscall.ECONNREFUSED)
	}

	s.eventually("kelp logs agent", "the client is another user's", "network.publishToAllUsers")
	s.equals(`kelp status -o json | jq '.refusals[] | select(.reason == "OtherUser") | .count >= 6'`, "true")

	s.step("and closes", func(s terminal) {
		s.run("kubectl delete service/web pod/web")
		for _, port := range ports {
			awaitFailure(s.t, s, netLoopback, port, syscall.ECONNREFUSED)
		}
	})
}

func TestNetPublishProblems(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	s.startNetPods("web")

	s.step("a taken port is reported and retried", func(s terminal) {
		squatter, err := s.Host.Listen("tcp", "127.0.0.1:17003")
		check(s.t, err)
		defer squatter.Close()
		s.netService("taken", "web", 17003, "type: LoadBalancer")
		s.awaitEvent("taken", "PortTaken", "17003", "portMappings")
		s.eventually("kelp status || true", "17003", "/taken", "portMappings")
		awaitAnswer(s.t, s, netLoopback, int(s.urlOf("taken", 17003).Port()), "web", anyClient)
		check(s.t, squatter.Close())
		awaitAnswer(s.t, s, netLoopback, 17003, "web", anyClient)
	})
	s.step("a low host port opens higher", func(s terminal) {
		s.startNetPods("low " + netHostPort(81, ""))
		awaitAnswer(s.t, s, netLoopback, 8081, "low", anyClient)
		s.awaitEvent("low", "port 81 is open on the host at 127.0.0.1:8081, since the host allows this user ports from 1024 up")
	})
	s.step("a pod cannot publish beyond loopback", func(s terminal) {
		s.createPod("bold", fmt.Sprintf("containers: [{name: c, image: registry.test/server:1, ports: [%s]}]", netHostPort(17004, "hostIP: "+s.Host.IPv4.String())))
		s.awaitEvent("bold", "17004", "publish-address")
		awaitFailure(s.t, s, s.Host.IPv4, 17004, syscall.ECONNREFUSED)
	})
	s.step("SCTP is refused aloud", func(s terminal) {
		s.apply("{apiVersion: v1, kind: Service, metadata: {name: sctp}, spec: {type: NodePort, ports: [{port: 9, protocol: SCTP}]}}")
		s.awaitEvent("sctp", "NotPublishable", "SCTP")
	})
}

func TestNetPublishOnTheNetwork(t *testing.T) {
	t.Parallel()
	s, friend, stranger := dualStack.join(t), newHost(t), newHost(t)
	web := s.startNetPods("web "+netHostPort(17001, ""), "private "+netHostPort(17002, "hostIP: 127.0.0.1"))[0]
	keepsAddress := func(s terminal, port int) {
		s.t.Helper()
		for i, to := range hostAddrs(s.Host) {
			awaitAnswer(s.t, friend, to, port, "web", hostAddrs(friend)[i])
		}
	}

	s.step("hostPort", func(s terminal) {
		keepsAddress(s, 17001)
		for _, node := range s.nodeAddrs() {
			awaitAnswer(s.t, web, node, 17001, "web", anyClient)
		}
		awaitAnswer(s.t, s, netLoopback, 17002, "private", anyClient)
		awaitFailure(s.t, friend, s.Host.IPv4, 17002, syscall.ECONNREFUSED)
	})
	s.step("hostNetwork", func(s terminal) {
		s.startPodSpec("on-node", "hostNetwork: true\ncontainers: [{name: c, image: registry.test/server:1, ports: [{containerPort: 7007}]}]")
		waitFor(s.t, func() error {
			c, err := netDial(friend, "tcp", s.Host.IPv4, netEchoPort, patience)
			if err != nil {
				return err
			}
			defer c.Close()
			return netEcho(c, 1<<20)
		})
	})
	s.step("NodePort and LoadBalancer", func(s terminal) {
		s.netService("local", "web", 17003, "type: LoadBalancer, externalTrafficPolicy: Local")
		keepsAddress(s, 17003)
		keepsAddress(s, s.nodePort("local"))
		if url := s.urlOf("local", 17003); url != netip.AddrPortFrom(s.Host.IPv4, 17003) {
			s.t.Errorf("the URL has %s", url)
		}
		awaitAnswer(s.t, web, s.Host.IPv4, 17003, "web", anyClient)
	})
	s.step("no node ports", func(s terminal) {
		s.netService("bare", "web", 17004, "type: LoadBalancer, allocateLoadBalancerNodePorts: false")
		awaitAnswer(s.t, friend, s.Host.IPv4, 17004, "web", anyClient)
		s.run(`kubectl patch service bare -p '{"spec": {"externalTrafficPolicy": "Local"}}'`)
		keepsAddress(s, 17004)
	})
	s.step("source ranges", func(s terminal) {
		s.netService("ranged", "web", 17005, fmt.Sprintf(`type: LoadBalancer, loadBalancerSourceRanges: ["%s/32", "%s/128"]`, friend.IPv4, friend.IPv6))
		for _, port := range []int{17005, s.nodePort("ranged")} {
			for _, to := range hostAddrs(s.Host) {
				awaitAnswer(s.t, friend, to, port, "web", anyClient)
			}
			check(s.t, netDenied(resetAtPort, stranger, friend, port, hostAddrs(s.Host)...))
		}
	})
	s.step("another class is left alone, and port 80 is mapped", func(s terminal) {
		s.netService("foreign", "web", 17006, "type: LoadBalancer, loadBalancerClass: example.com/other")
		s.netService("mapped", "web", 80, "type: LoadBalancer, externalTrafficPolicy: Local")
		keepsAddress(s, 8080)
		s.awaitEvent("mapped", "port 80 is open", ":8080")
		awaitFailure(s.t, friend, s.Host.IPv4, 17006, syscall.ECONNREFUSED)
		s.equals("kubectl get service foreign -o jsonpath='{.status.loadBalancer.ingress}'", "")
	})
}
