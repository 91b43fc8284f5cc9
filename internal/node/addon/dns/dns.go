// Package dns is the cluster's DNS server: CoreDNS, run as a library in the
// node process, so that it needs no image and no pod.
package dns

import (
	"context"
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/coredns/caddy"
	"github.com/coredns/coredns/core/dnsserver"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/record"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/component"
)

// corefile is CoreDNS's configuration, which has no Go type. Cluster names are not
// cached, since they are in memory already, and nor are failures, which end when
// the host's resolver is back. inside goes into kelp's server block, and after follows it.
func corefile(n *plan.Node, inside, after string) caddy.Input {
	return caddy.CaddyfileInput{Filepath: "Corefile", ServerTypeName: "dns", Contents: fmt.Appendf(nil, `.:53 {
	%[1]s
	count
	errors
	loadbalance
	cache 30 {
		disable success %[2]s
		disable denial %[2]s
		servfail 0
	}
	outside
	%[3]s
}
%[4]s
`, bind(n), nodefs.ClusterDomain, inside, after)}
}

func bind(n *plan.Node) string {
	words := []string{"bind"}
	for _, family := range n.Addresses.Families() {
		words = append(words, family.DNS().String())
	}
	return strings.Join(words, " ")
}

var kubernetesStanza = fmt.Sprintf(`kubernetes %s in-addr.arpa ip6.arpa {
		kubeconfig %s
		pods insecure
		fallthrough in-addr.arpa ip6.arpa
		ttl 30
	}`, nodefs.ClusterDomain, nodefs.Kubeconfig(nodefs.NodeAddons))

// Server is the node's one DNS server.
type Server struct {
	node *plan.Node
	// started gives the result of the start, after which instance is set.
	started  chan error
	instance *caddy.Instance
	// first is kelp's server block as it started.
	first *dnsserver.Config
	// custom is the users' part of the configuration in force.
	custom map[string]string
}

// Start starts the server, once in a process. Call it before anything else logs:
// the kubernetes plugin takes over klog, which Start then takes back.
func Start(n *plan.Node) (*Server, error) {
	caddy.Quiet, dnsserver.Quiet = true, true
	s := &Server{node: n, started: make(chan error, 1)}
	s.registerPlugins()
	configured := make(chan struct{}, 1)
	caddy.RegisterParsingCallback("dns", "kubernetes", func(caddy.Context) error {
		if s.instance == nil {
			component.ResetLogger()
			configured <- struct{}{}
		}
		return nil
	})
	go func() {
		// This returns only when the plugin has listed the Services.
		var err error
		s.instance, err = caddy.Start(corefile(n, kubernetesStanza, ""))
		s.started <- err
	}()
	select {
	case err := <-s.started:
		if s.started <- err; err != nil {
			return nil, fmt.Errorf("DNS: %w", err)
		}
	case <-configured:
	}
	return s, nil
}

// Run keeps the server running, with the users' changes, until ctx ends.
func (s *Server) Run(ctx context.Context, api kubernetes.Interface, events record.EventRecorder) error {
	select {
	case <-ctx.Done():
		return nil
	case err := <-s.started:
		if err != nil {
			return err
		}
	}
	return s.followCustom(ctx, api, events)
}

// Check resolves the API's name as a pod does, through the DNS Service.
// It waits longer for the answer the longer the start has taken, as on a slow host.
func Check(ctx context.Context, n *plan.Node, began time.Time) error {
	return CheckServer(ctx, n.Addresses.IPv4.DNSService().String(), nodefs.ClusterDomain, began)
}

// CheckServer is Check for any cluster's server and domain.
func CheckServer(ctx context.Context, address, domain string, began time.Time) error {
	server := net.JoinHostPort(address, "53")
	resolver := net.Resolver{PreferGo: true, Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "udp", server)
	}}
	ctx, cancel := context.WithTimeout(ctx, max(checkTimeout, time.Since(began)/20))
	defer cancel()
	_, err := resolver.LookupNetIP(ctx, "ip4", "kubernetes.default.svc."+domain+".")
	return err
}

// checkTimeout is short, since a query sent before kube-proxy's first rules
// gets no answer at all.
const checkTimeout = 40 * time.Millisecond
