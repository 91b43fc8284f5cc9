//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"testing"
)

// registryFront serves the plain registry from another host.
func registryFront() http.Handler {
	front := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: "registry"})
	front.Transport = &http.Transport{DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return reg.Host.Dial(ctx, "tcp", "127.0.0.1:5000")
	}}
	return front
}

// TestNetSharedHost is about what two nodes and their host have open to each other.
func TestNetSharedHost(t *testing.T) {
	t.Parallel()
	s := newUser(t, newHost(t), "ann", ordinary)
	s.reportOnFailure()
	own, proxied := fmt.Sprint(s.Host.IPv4, ":5000"), reg.Host.IPv4.String()
	var proxy tunnelProxy
	serveHTTP(t, s.Host, ":5000", registryFront())
	serveHTTP(t, s.Host, ":3128", &proxy)
	clusterSpec{config: fmt.Sprintf("    %q: {plainHTTP: true}\n    %s: {ca: ca.crt}\n", own, proxied)}.configure(s)
	s.run(fmt.Sprintf("HTTPS_PROXY=http://%s:3128 NO_PROXY=%s %s --config kelp.yaml --nodes 2 --publish-address 0.0.0.0", s.Host.IPv4, reg.TLS, upCommand))
	first, second := s.startNetPodsOn(s, "kelp", "first")[0], s.startNetPodsOn(s, "kelp-2", "second")[0]

	s.step("pods are kept from the host's own address, and the log says how to open it", func(s terminal) {
		serveNetWhoami(s.t, s.Host, "", netWhoamiPort)
		for _, pod := range []*netPod{first, second} {
			check(s.t, netDenied(closedPort, pod, s, netWhoamiPort, s.Host.IPv4))
		}
		s.eventually("kelp logs agent", fmt.Sprintf("refused TCP from %s to %s:7008", first.addrs[0], s.Host.IPv4), "add 7008 to network.hostLoopbackPorts")
		s.equals("kelp status -o json | jq -c '[.flows.refused, (.refusals[] | .reason, .count)]'", `[2,"HostAddress",2]`)
		s.prints("kelp status", "REFUSED", "add 7008 to network.hostLoopbackPorts")
	})
	s.step("but not from the ports that either node publishes", func(s terminal) {
		s.netService("first", "first", 9, "type: NodePort")
		for _, pod := range []*netPod{first, second} {
			awaitAnswer(s.t, pod, s.Host.IPv4, s.nodePort("first"), "first", anyClient)
		}
	})
	s.step("pulls reach a registry and a proxy there", func(s terminal) {
		s.pull("own", own+"/toolbox:1", "")
		s.pull("proxied", proxied+"/toolbox:1", "")
		s.await("--for=condition=Ready pod/own pod/proxied")
		if _, ok := proxy.asked.Load(proxied + ":443"); !ok {
			s.t.Error("the pull did not use HTTPS_PROXY")
		}
		s.fails("kubectl exec own -- wget -qO- http://"+own+"/v2/", "Connection refused")
	})

	s.apply(`{apiVersion: apps/v1, kind: DaemonSet, metadata: {name: on-node}, spec: {selector: {matchLabels: {app: on-node}}, template: {
		metadata: {labels: {app: on-node}},
		spec: {hostNetwork: true, containers: [{name: c, image: registry.test/toolbox:1, ports: [{containerPort: 9100}]}]}}}}`)
	s.awaitRollout("daemonset/on-node")
	s.step("a port that the other node has taken", func(s terminal) {
		events := s.eventually("kubectl get events --field-selector reason=PortTaken -o custom-columns=:message", "0.0.0.0:9100 is taken by the node kelp", "of this cluster", "for Pod default/on-node-")
		if strings.Contains(events, "another program") {
			s.t.Errorf("an event blames the host:\n%s", events)
		}
	})
	s.step("a hostNetwork pod reads nothing without a login", func(s terminal) {
		for pod := range strings.FieldsSeq(s.run("kubectl get pods -l app=on-node -o name")) {
			s.checkListeners("kubectl exec " + pod + " -- ")
		}
	})
	s.step("both nodes lose their keys and their lists of nodes", func(s terminal) {
		s.run("kubectl label node kelp-2 kept=yes; kubectl delete daemonsets,pods --all --wait=false; kelp down")
		for _, node := range []string{"kelp", "kelp-2"} {
			s.run(`rm "$1"; : >"$2"; : >"$3"`, nodeFile(node, "member.key"), nodeFile(node, "peers.json"), nodeFile(node, ".spare-peers.json"))
		}
		s.prints(upCommand+" 2>&1", "peers.json", nodeFile("kelp-2", "member.key")+" was missing")
		s.equals("kelp status -o json | jq .healthy", "true")
		s.equals("kubectl get nodes -l kept=yes -o name", "node/kelp-2")
		s.eventually("jq length "+nodeFile("kelp", "peers.json"), "2")
	})
}

// checkListeners goes through all that listens in a node's network. in runs a command there.
func (s terminal) checkListeners(in string) {
	s.t.Helper()
	withLogin, healthOnly := []uint16{6443, 10247, 10250}, []uint16{10248, 10256}
	var others []uint16
	// The first two lines are headings.
	for line := range strings.Lines(s.run(in + "netstat -lnt | tail -n +3")) {
		local := strings.Fields(line)[3]
		cut := strings.LastIndexByte(local, ':')
		address := netip.MustParseAddrPort(net.JoinHostPort(local[:cut], local[cut+1:]))
		switch port := address.Port(); {
		case port == 53 || slices.Contains(withLogin, port):
			continue
		case port == 10246:
			// The keeper hangs up on all but the control-plane nodes, and answers those only if they prove their keys.
			s.fails(in+fmt.Sprintf("wget -qO- http://%s/", address), "wget: error getting response")
			continue
		case !address.Addr().IsLoopback():
			s.t.Errorf("every pod can reach %s", address)
		case slices.Contains(healthOnly, port):
			s.run(in + fmt.Sprintf("wget -qO- http://%s/healthz", address))
		default:
			others = append(others, port)
		}
		for _, path := range []string{"metrics", "configz", "debug/pprof/"} {
			s.fails(in+fmt.Sprintf("wget -qO- http://%s/%s", address, path), "404 Not Found")
		}
	}
	// They take one-time tokens from the kubelet.
	if len(others) != 2 {
		s.t.Errorf("want only containerd's server for exec and attach, and its relay, beside the known ports, and got %v", others)
	}
	s.fails(in+"wget -qO- http://127.0.0.1:10249/metrics", "Connection refused")
	s.equals(in+"netstat -lnu | awk 'NR > 2 {sub(/.*:/, \"\", $4); print $4}' | sort -u", "53")
	// An abstract socket belongs to the network, and has no mode that keeps anyone out. The flag marks a listener.
	s.equals(in+"cat /proc/net/unix | awk '$4 == \"00010000\" {n++; if ($8 ~ /^@/) print $8} END {print (n > 0)}'", "1")
}
