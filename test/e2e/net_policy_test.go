//go:build e2e

package e2e

import (
	"fmt"
	"testing"
)

func (s terminal) netPolicy(name, spec string) {
	s.t.Helper()
	s.apply(fmt.Sprintf("{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: %s}, spec: {%s}}", name, spec))
}

func TestNetPolicyIngress(t *testing.T) {
	t.Parallel()
	s, other := dualStack.join(t), dualStack.join(t)
	friendHost, strangerHost := newHost(t), newHost(t)
	s.netPolicy("web", fmt.Sprintf(`podSelector: {matchLabels: {run: web}}, ingress: [{
		from: [{podSelector: {matchLabels: {run: friend}}}, {ipBlock: {cidr: 192.0.2.0/24, except: [%s/32]}}],
		ports: [{port: whoami}, {port: whoami-udp, protocol: UDP}]}]`, strangerHost.IPv4))
	// The pod gets ready, so the kubelet's probes pass.
	pods := s.startNetPods("web "+netHostPort(17011, ""), "friend", "stranger")
	web, friend, stranger := pods[0], pods[1], pods[2]
	foreigner := other.startNetPods("friend")[0]
	s.netService("web", "web", netWhoamiPort, "")
	targets := append(s.netAddrs("service web", ".spec.clusterIPs[*]"), web.addrs...)

	for _, to := range targets {
		awaitAnswer(t, friend, to, netWhoamiPort, "web", anyClient)
		awaitAnswer(t, web, to, netWhoamiPort, "web", anyClient)
	}
	check(t, netDenied(dropped, stranger, friend, netWhoamiPort, targets...))
	check(t, netDenied(dropped, foreigner, friend, netWhoamiPort, targets...))
	check(t, netDenied(dropped, friend, web, netEchoPort, web.addrs...))
	awaitAnswer(t, friendHost, s.Host.IPv4, 17011, "web", friendHost.IPv4)
	check(t, netDenied(droppedBehindPort, strangerHost, friendHost, 17011, s.Host.IPv4))

	s.step("labels are followed", func(s terminal) {
		s.run("kubectl label --overwrite pod/friend run=former; kubectl label --overwrite pod/stranger run=friend")
		awaitAnswer(s.t, stranger, web.addrs[0], netWhoamiPort, "web", anyClient)
		// A new socket can get the port of an earlier one, whose flow is still open.
		waitFor(s.t, func() error { return netDenied(dropped, friend, stranger, netWhoamiPort, targets...) })
	})
	s.step("policies add up", func(s terminal) {
		s.netPolicy("neighbours", "podSelector: {}, ingress: [{from: [{namespaceSelector: {matchLabels: {netpolicy: neighbour}}}]}]")
		other.in(s.t).run("kubectl label namespace $NAMESPACE netpolicy=neighbour")
		awaitAnswer(s.t, foreigner, web.addrs[1], netWhoamiPort, "web", anyClient)
		awaitAnswer(s.t, stranger, web.addrs[1], netWhoamiPort, "web", anyClient)
	})
	s.step("with none, all is open", func(s terminal) {
		s.run("kubectl delete networkpolicy --all")
		awaitAnswer(s.t, friend, web.addrs[0], netWhoamiPort, "web", anyClient)
	})
}

func TestNetPolicyEgress(t *testing.T) {
	t.Parallel()
	s, far := dualStack.join(t), newHost(t)
	serveNet(t, far)
	pods := s.startNetPods("client", "web")
	client, web := pods[0], pods[1]
	api, node := s.netAddrs("-n default service kubernetes", ".spec.clusterIP")[0], s.nodeAddrs()[0]
	host, dns := s.netLookup("client", "a", "host.kelp.internal"), s.netAddrs("-n kube-system service kube-dns", ".spec.clusterIP")[0]

	s.step("a pod is closed in from its first packet", func(s terminal) {
		s.netPolicy("closed", "podSelector: {matchExpressions: [{key: run, operator: In, values: [early, client]}]}, policyTypes: [Egress]")
		for name, want := range map[string]string{"early": "timed out", "free": far.Name} {
			// Only the pod that must get no answer may be quick to give up.
			seconds := map[string]int{"early": 5, "free": 120}[name]
			script := fmt.Sprintf("nc -w %d %s 7008 </dev/null", seconds, far.IPv4)
			s.run(`kubectl run "$1" --image registry.test/server:1 --restart Never --command -- sh -c "$2"`, name, script)
			s.eventually("kubectl logs "+name, want)
		}
	})
	s.step("from pods, the network, the node and the host", func(s terminal) {
		const allowedOnHost = 7106
		serveNetWhoami(s.t, s.Host, "127.0.0.1", allowedOnHost)
		check(s.t, netDenied(dropped, client, web, netWhoamiPort, append(hostAddrs(far), web.addrs...)...))
		check(s.t, netDenied(dropped, client, web, allowedOnHost, host))
		check(s.t, netDenied(droppedTCP, client, web, 443, api))
		check(s.t, netDenied(droppedTCP, client, web, 10250, node))
		check(s.t, netDenied(droppedTCP, client, web, 53, dns))
	})
	s.step("the usual rule opens DNS and no more", func(s terminal) {
		s.netPolicy("dns", `podSelector: {matchLabels: {run: client}}, policyTypes: [Egress], egress: [{to: [{
			namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}}, podSelector: {matchLabels: {k8s-app: kube-dns}}}]}]`)
		if got := s.netLookup("client", "a", far.DNSName()); got != far.IPv4 {
			s.t.Errorf("%s resolves to %s", far.DNSName(), got)
		}
		netConnect(s.t, client, "tcp", dns, 53)
		server := s.netAddrs("-n kube-system endpointslices -l kubernetes.io/service-name=kube-dns", ".items[0].endpoints[0].addresses[0]")[0]
		// The kubelet listens at every address of the node, the DNS server's too.
		check(s.t, droppedTCP.check(netProbe{client, server, 10250}, netProbe{web, node, 10250}))
		check(s.t, netDenied(dropped, client, web, netWhoamiPort, hostAddrs(far)...))
	})
	s.step("blocks and port ranges", func(s terminal) {
		s.netPolicy("blocks", fmt.Sprintf(`podSelector: {matchLabels: {run: client}}, policyTypes: [Egress], egress: [
			{to: [{ipBlock: {cidr: "%s/128"}}], ports: [{port: 7008, endPort: 7010}, {port: 7008, endPort: 7010, protocol: UDP}]},
			{to: [{ipBlock: {cidr: %s/32}}], ports: [{port: 6443}]}]`, far.IPv6, node))
		awaitAnswer(s.t, client, far.IPv6, netWhoamiPort, far.Name, s.Host.IPv6)
		netConnect(s.t, client, "tcp", api, 443)
		check(s.t, netDenied(dropped, client, web, netEchoPort, far.IPv6))
		check(s.t, netDenied(dropped, client, web, netWhoamiPort, far.IPv4))
	})
}
