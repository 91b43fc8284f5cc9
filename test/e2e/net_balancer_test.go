//go:build e2e

package e2e

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
)

func (s terminal) balancerAddrs(service string) []netip.Addr {
	s.t.Helper()
	return s.netAddrs("service "+service, ".status.loadBalancer.ingress[*].ip")
}

// urlOf is the address in the URL that kelp status gives for a Service's TCP port.
func (s terminal) urlOf(service string, port int) netip.AddrPort {
	s.t.Helper()
	url := s.eventually(fmt.Sprintf(`kelp status -o json |
		jq -er '.ports[] | select(.owner == "Service '${NAMESPACE-default}'/%s" and .port == %d and .protocol == "TCP") | .url'`, service, port))
	_, address, _ := strings.Cut(url, "://")
	at, err := netip.ParseAddrPort(address)
	check(s.t, err)
	return at
}

func TestLoadBalancers(t *testing.T) {
	t.Parallel()
	s := newCluster(t, clusterSpec{flags: "--nodes 2", config: "network: {dualStack: true}\n"})
	pods := append(s.startNetPodsOn(s, "kelp", "first", "third"), s.startNetPodsOn(s, "kelp-2", "second")...)
	s.startPodSpec("on-node", "hostNetwork: true\nnodeName: kelp-2\ncontainers: [{name: c, image: registry.test/toolbox:1}]")
	// The oldest Service is the last to become a LoadBalancer.
	s.netService("third", "third", 80, "")
	s.netService("first", "first", 80, "type: LoadBalancer")
	s.netService("second", "second", 80, "type: LoadBalancer, externalTrafficPolicy: Local")
	s.netService("third", "third", 80, "type: LoadBalancer, allocateLoadBalancerNodePorts: false")
	names := []string{"first", "second", "third"}
	addresses, urls := map[string][]netip.Addr{}, map[string]netip.AddrPort{}

	s.step("each has its own address, which answers on every node", func(s terminal) {
		for _, name := range names {
			if addresses[name] = s.balancerAddrs(name); len(addresses[name]) != 2 {
				s.t.Fatalf("%s has %v, want an address of each family", name, addresses[name])
			}
			for _, address := range addresses[name] {
				for _, pod := range pods {
					awaitAnswer(s.t, pod, address, 80, name, anyClient)
				}
				s.eventually(fmt.Sprintf("kubectl exec on-node -- nc -w 5 %s 80", address), name+" ")
			}
		}
		s.fails(fmt.Sprintf("kubectl create service clusterip thief --tcp 80 --clusterip %s", addresses["first"][0]), "already allocated")
	})
	s.step("and its own URL on the host", func(s terminal) {
		for _, name := range names {
			urls[name] = s.urlOf(name, 80)
			awaitAnswer(s.t, s, urls[name].Addr(), int(urls[name].Port()), name, anyClient)
			s.awaitEvent(name, "use http://"+urls[name].String())
			s.prints("kelp status | grep '^80/TCP.*/"+name+"'", "http://"+urls[name].String())
		}
		if urls["first"].String() != "127.0.0.1:8080" || int(urls["second"].Port()) != s.nodePort("second") {
			s.t.Errorf("the URLs are %v", urls)
		}
		s.equals("kubectl get events -o name --field-selector reason=PortTaken", "")
	})
	s.step("both last through a restart", func(s terminal) {
		s.run("kelp down; " + upCommand)
		for _, name := range names {
			if url, now := s.urlOf(name, 80), s.balancerAddrs(name); url != urls[name] || !slices.Equal(now, addresses[name]) {
				s.t.Errorf("%s has %s and %v, and had %s and %v", name, url, now, urls[name], addresses[name])
			}
			awaitAnswer(s.t, s, netLoopback, int(urls[name].Port()), name, anyClient)
		}
	})
	s.step("a Service that asks for 8080 gets it", func(s terminal) {
		s.netService("exact", "third", 8080, "type: LoadBalancer")
		awaitAnswer(s.t, s, netLoopback, 8080, "third", anyClient)
		awaitAnswer(s.t, s, netLoopback, int(s.urlOf("first", 80).Port()), "first", anyClient)
	})
	s.step("the next takes a port that is freed, and its old URL still works", func(s terminal) {
		s.run("kubectl delete service first exact")
		for _, port := range []uint16{8080, urls["second"].Port()} {
			awaitAnswer(s.t, s, netLoopback, int(port), "second", anyClient)
		}
	})
	s.step("all is freed with the LoadBalancer", func(s terminal) {
		s.run(`kubectl delete service second; kubectl patch service third -p '{"spec": {"type": "ClusterIP"}}'`)
		s.eventually(`echo "<$(kubectl get ipaddresses -l ipaddress.kubernetes.io/managed-by=kelp-balancer -o name)>"`, "<>")
		for _, url := range urls {
			awaitFailure(s.t, s, netLoopback, int(url.Port()), syscall.ECONNREFUSED)
		}
	})
}
