//go:build e2e

package e2e

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"net/url"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sync/errgroup"

	"kelp/test/images"
)

// lookupSource prints the first IPv4 address of a name.
const lookupSource = `#include <arpa/inet.h>
#include <netdb.h>
#include <stdio.h>
int main(int argc, char **argv) {
	struct addrinfo *all;
	int failure = getaddrinfo(argv[1], 0, 0, &all);
	if (failure) return fprintf(stderr, "%s\n", gai_strerror(failure)), 1;
	while (all->ai_family != AF_INET) all = all->ai_next;
	return puts(inet_ntoa(((struct sockaddr_in *)all->ai_addr)->sin_addr)) < 0;
}`

// pushMuslImage adds registry.test/musl:1, which has that program as lookup.
func pushMuslImage(t *testing.T) {
	program := filepath.Join(t.TempDir(), "lookup")
	compiler := exec.Command("musl-gcc", "-static", "-o", program, "-x", "c", "-")
	compiler.Stdin = strings.NewReader(lookupSource)
	if out, err := compiler.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	lookup, err := images.Copy(program, "/bin/lookup", 0o755)
	check(t, err)
	im := images.Toolbox
	im.Name, im.Layers = "musl:1", append(slices.Clip(im.Layers), images.Layer{Files: []images.File{lookup}})
	check(t, reg.Push(t.Context(), im))
}

// serveSlowDNS gives each name below slow.test the address 192.0.2.77, after a while.
func (s terminal) serveSlowDNS(address string, delay time.Duration) {
	handler := dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		reply, q := new(dns.Msg).SetReply(query), query.Question[0]
		if !strings.HasSuffix(q.Name, ".slow.test.") {
			reply.Rcode = dns.RcodeNameError
		} else if time.Sleep(delay); q.Qtype == dns.TypeA {
			reply.Answer = []dns.RR{&dns.A{Hdr: dns.RR_Header{Name: q.Name, Rrtype: dns.TypeA, Class: dns.ClassINET}, A: net.IPv4(192, 0, 2, 77)}}
		}
		_ = w.WriteMsg(reply) // The client reports that.
	})
	udp, err := s.Host.ListenPacket("udp", address+":53")
	check(s.t, err)
	tcp, err := s.Host.Listen("tcp", address+":53")
	check(s.t, err)
	s.t.Cleanup(func() { udp.Close(); tcp.Close() })
	for _, server := range []*dns.Server{{PacketConn: udp, Handler: handler}, {Listener: tcp, Handler: handler}} {
		go func() { _ = server.ActivateAndServe() }() // It ends when its socket closes.
	}
}

func TestNames(t *testing.T) {
	t.Parallel()
	pushMuslImage(t)
	s, peer := newCluster(t, clusterSpec{config: "network: {hostLoopbackPorts: [9443]}\n"}), newHost(t)
	s.startPod("musl", "registry.test/musl:1")
	s.startPodSpec("on-node", "hostNetwork: true\ncontainers: [{name: c, image: registry.test/musl:1}]")
	pod := s.startNetPods("web")[0]
	resolves := func(s terminal, name, want string) {
		s.t.Helper()
		s.eventually("kubectl exec musl -- lookup "+name, want)
	}
	apiIP := s.run("kubectl -n default get service kubernetes -o jsonpath={.spec.clusterIP}")
	dnsIP := s.netAddrs("-n kube-system service kube-dns", ".spec.clusterIP")[0]
	host := s.netLookup("musl", "a", "host.kelp.internal").String()

	s.step("a musl program", func(s terminal) {
		resolves(s, "kubernetes", apiIP)
		resolves(s, peer.DNSName(), peer.IPv4.String())
		s.fails("kubectl exec musl -- lookup absent.test", "Name does not resolve")
	})

	s.step("the host's name, everywhere", func(s terminal) {
		s.equals("kubectl exec on-node -- lookup host.kelp.internal", host)
		s.run("kubectl create service externalname outer --external-name host.kelp.internal")
		resolves(s, "outer", host)
		// The API server gets as far as this server, which speaks no TLS.
		serveHTTP(s.t, s.Host, "127.0.0.1:9443", http.NotFoundHandler())
		s.apply(`{apiVersion: admissionregistration.k8s.io/v1, kind: MutatingWebhookConfiguration, metadata: {name: on-host}, webhooks: [{
			name: on-host.example.test, admissionReviewVersions: [v1], sideEffects: None, clientConfig: {url: "https://host.kelp.internal:9443/"},
			rules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [limitranges]}]}]}`)
		s.eventually(`kubectl create --dry-run=server -f - <<<'{"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "l"}}' 2>&1 || true`, "server gave HTTP response")
	})

	s.step("the host's hosts file, as it changes", func(s terminal) {
		local := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: reg.Plain})
		local.Transport = &http.Transport{DialContext: s.Dial}
		serveHTTP(s.t, s.Host, "127.0.0.1:5555", local)
		admin(s).run(`printf '127.0.0.1 localhost myreg.test\n192.0.2.7 db.lab\n' >/etc/hosts`)
		resolves(s, "db.lab", "192.0.2.7")
		s.pull("by-alias", "myreg.test:5555/toolbox:1", "")
		s.pull("by-kelps-name", "host.kelp.internal:5555/toolbox:1", "")
		s.await("--for=condition=Ready pod/by-alias pod/by-kelps-name")
		admin(s).run(`sed -i s/192.0.2.7/192.0.2.8/ /etc/hosts; echo search lab >>/etc/resolv.conf`)
		resolves(s, "db.lab", "192.0.2.8")
		s.eventually("kelp shell -- cat /etc/resolv.conf", "search lab")
		s.startPod("later", "registry.test/musl:1")
		s.equals("kubectl exec later -- lookup db", "192.0.2.8")
	})

	s.step("the ConfigMap coredns-custom", func(s terminal) {
		zone, err := peer.ServeDNS(peer.IPv4.String() + ":53")
		check(s.t, err)
		defer zone.Close()
		zone.Set("git.corp.example", netip.MustParseAddr("192.0.2.21"))
		const custom = `{apiVersion: v1, kind: ConfigMap, metadata: {name: coredns-custom, namespace: kube-system}, data: {
			names.override: "hosts /etc/coredns/custom/extra {\n fallthrough\n}\nrewrite name exact api.example kubernetes.default.svc.cluster.local\n%s",
			extra: "192.0.2.20 extra.example\n", corp.server: "corp.example:53 {\r\n forward . %s\r\n}\r\n"}}`
		s.apply(fmt.Sprintf(custom, "", peer.IPv4))
		works := func() {
			for name, want := range map[string]string{"extra.example": "192.0.2.20", "api.example": apiIP, "git.corp.example": "192.0.2.21", "outer": host, "db.lab": "192.0.2.8"} {
				resolves(s, name, want)
			}
		}
		works()
		s.apply(fmt.Sprintf(custom, "nonsense here", peer.IPv4))
		s.eventually("kubectl -n kube-system get events", "InvalidDNSConfig", "names.override:5", "nonsense")
		works()
		s.run("kubectl -n kube-system delete configmap coredns-custom; kubectl create service externalname newer --external-name db.lab")
		s.eventually("kubectl exec musl -- lookup api.example 2>&1 || true", "Name does not resolve")
		resolves(s, "newer", "192.0.2.8")
		if restarts := s.component("node").Restarts; restarts != 0 {
			s.t.Errorf("the node process was restarted %d times", restarts)
		}
	})

	s.step("a slow server, and a burst over TCP", func(s terminal) {
		ask := func(network, name string) error {
			conn, err := netDial(pod, network, dnsIP, 53, patience)
			if err != nil {
				return err
			}
			defer conn.Close()
			answer, _, err := (&dns.Client{Timeout: patience}).ExchangeWithConn(new(dns.Msg).SetQuestion(name+".slow.test.", dns.TypeA), &dns.Conn{Conn: conn})
			if err == nil && len(answer.Answer) != 1 {
				err = fmt.Errorf("%s by %s: %s", name, network, dns.RcodeToString[answer.Rcode])
			}
			return err
		}
		s.serveSlowDNS("127.0.0.53", 2500*time.Millisecond)
		s.serveSlowDNS("127.0.0.54", 200*time.Millisecond)
		original := admin(s).run("cat /etc/resolv.conf; sed -i 's/^nameserver.*/nameserver 127.0.0.53/' /etc/resolv.conf")
		check(s.t, ask("udp", "one"))
		admin(s).run("sed -i s/127.0.0.53/127.0.0.54/ /etc/resolv.conf")
		var burst errgroup.Group
		for i := range 300 {
			burst.Go(func() error { return ask("tcp", fmt.Sprint("burst", i)) })
		}
		check(s.t, burst.Wait())
		check(s.t, ask("udp", "after"))
		admin(s).run(`echo "$1" >/etc/resolv.conf`, original)
	})

	s.step("a selector hands the Service to the user's server", func(s terminal) {
		const ours = "echo ours=$(kubectl -n kube-system get endpointslices -l endpointslice.kubernetes.io/managed-by=kelp -o name | wc -l)"
		s.run(`kubectl -n kube-system patch service kube-dns -p '{"spec": {"selector": {"app": "mine"}}}'`)
		s.eventually(ours, "ours=0")
		s.run(`kubectl -n kube-system patch service kube-dns -p '{"spec": {"selector": null}}'`)
		resolves(s, "kubernetes", apiIP)
		s.eventually(ours, "ours=1")
	})
}
