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
	_ "github.com/coredns/coredns/plugin/bind" // The plugins register themselves.
	_ "github.com/coredns/coredns/plugin/cache"
	_ "github.com/coredns/coredns/plugin/errors"
	_ "github.com/coredns/coredns/plugin/forward"
	_ "github.com/coredns/coredns/plugin/hosts"
	_ "github.com/coredns/coredns/plugin/kubernetes"
	_ "github.com/coredns/coredns/plugin/loadbalance"

	"kelp/internal/kube/upstream"
	"kelp/internal/layout"
	"kelp/internal/net/addrs"
	"kelp/internal/plan"
)

// corefile is CoreDNS's configuration, which has no Go type. Only addresses and
// constants go into it. Cluster names are not cached, since they are in memory
// already, and nor are failures, which end when the host's resolver is back.
func corefile(n *plan.Node) string {
	var listen, hosts []string
	for _, family := range n.Addresses.Families() {
		listen = append(listen, family.DNS().String())
		hosts = append(hosts, family.Host().String()+" "+addrs.HostName)
	}
	return fmt.Sprintf(`.:53 {
	bind %[1]s
	count
	errors
	loadbalance
	cache 30 {
		disable success %[2]s
		disable denial %[2]s
		servfail 0
	}
	hosts /dev/null %[3]s {
		%[4]s
		reload 0
	}
	kubernetes %[2]s in-addr.arpa ip6.arpa {
		kubeconfig %[5]s
		pods insecure
		fallthrough in-addr.arpa ip6.arpa
		ttl 30
	}
	forward . %[6]s {
		max_concurrent 1000
		max_fails 0
	}
}
`, strings.Join(listen, " "), layout.ClusterDomain, addrs.HostName, strings.Join(hosts, "\n\t\t"),
		layout.Kubeconfig(layout.NodeAddons), n.Addresses.IPv4.Gateway())
}

// Start starts the server, once in a process, and returns the function that
// keeps it running until its context ends. Call it before anything else logs:
// the kubernetes plugin takes over klog, which Start then takes back.
func Start(n *plan.Node) (run func(context.Context) error, err error) {
	caddy.Quiet, dnsserver.Quiet = true, true
	registerCount()
	configured := make(chan struct{})
	caddy.RegisterParsingCallback("dns", "kubernetes", func(caddy.Context) error {
		upstream.ResetLogger()
		close(configured)
		return nil
	})
	failed := make(chan error, 1)
	go func() {
		// This returns only when the plugin has listed the Services.
		if _, err := caddy.Start(caddy.CaddyfileInput{Contents: []byte(corefile(n)), Filepath: "Corefile", ServerTypeName: "dns"}); err != nil {
			failed <- err
		}
	}()
	select {
	case err := <-failed:
		return nil, fmt.Errorf("DNS: %w", err)
	case <-configured:
	}
	return func(ctx context.Context) error {
		select {
		case err := <-failed:
			return err
		case <-ctx.Done():
			return nil
		}
	}, nil
}

// Check resolves the API's name as a pod does, through the DNS Service.
// It waits longer for the answer the longer the start has taken, as on a slow host.
func Check(ctx context.Context, n *plan.Node, began time.Time) error {
	return CheckServer(ctx, n.Addresses.IPv4.DNSService().String(), layout.ClusterDomain, began)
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
