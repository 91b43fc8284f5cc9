package dns

import (
	"errors"
	"net/netip"
	"slices"

	"github.com/coredns/caddy"
	"github.com/coredns/coredns/core/dnsserver"
	"github.com/coredns/coredns/plugin"
	_ "github.com/coredns/coredns/plugin/bind" // The plugins register themselves.
	_ "github.com/coredns/coredns/plugin/cache"
	_ "github.com/coredns/coredns/plugin/errors"
	_ "github.com/coredns/coredns/plugin/file"
	_ "github.com/coredns/coredns/plugin/forward"
	_ "github.com/coredns/coredns/plugin/hosts"
	"github.com/coredns/coredns/plugin/kubernetes"
	_ "github.com/coredns/coredns/plugin/loadbalance"
	_ "github.com/coredns/coredns/plugin/log"
	"github.com/coredns/coredns/plugin/metrics"
	_ "github.com/coredns/coredns/plugin/rewrite"
	_ "github.com/coredns/coredns/plugin/template"
)

// registerPlugins adds kelp's own directives.
func (s *Server) registerPlugins() {
	// This is the prometheus plugin without its listener, which is open to all.
	register("count", "prometheus", func(config *dnsserver.Config) error {
		counter := metrics.New("")
		counter.AddZone(".")
		config.AddPlugin(func(next plugin.Handler) plugin.Handler {
			counter.Next = next
			return counter
		})
		return nil
	})
	// It is last, so a user's forward comes before it.
	last := newOutside(netip.AddrPortFrom(s.node.Addresses.IPv4.Gateway(), 53))
	register("outside", "forward", func(config *dnsserver.Config) error {
		if s.first == nil {
			s.first = config
		}
		config.AddPlugin(func(plugin.Handler) plugin.Handler { return last })
		return nil
	})
	// A reload uses the first kubernetes plugin again. A new one would list every
	// Service anew, and take klog from under the kubelet.
	register("cluster", "kubernetes", func(config *dnsserver.Config) error {
		first, ok := s.first.Handler("kubernetes").(*kubernetes.Kubernetes)
		if !ok {
			return errors.New("CoreDNS does not show its kubernetes plugin")
		}
		config.AddPlugin(func(next plugin.Handler) plugin.Handler {
			again := *first
			again.Next = next
			return &again
		})
		return nil
	})
}

// register adds a directive with no arguments, whose plugin runs just after another.
func register(name, after string, setup func(*dnsserver.Config) error) {
	dnsserver.Directives = slices.Insert(dnsserver.Directives, slices.Index(dnsserver.Directives, after)+1, name)
	plugin.Register(name, func(c *caddy.Controller) error { return setup(dnsserver.GetConfig(c)) })
}
