package dns

import (
	"slices"

	"github.com/coredns/caddy"
	"github.com/coredns/coredns/core/dnsserver"
	"github.com/coredns/coredns/plugin"
	"github.com/coredns/coredns/plugin/metrics"
)

// registerCount adds the directive "count", which is the prometheus plugin
// without its listener: that one is open to all.
func registerCount() {
	dnsserver.Directives = slices.Insert(dnsserver.Directives, slices.Index(dnsserver.Directives, "prometheus"), "count")
	plugin.Register("count", func(c *caddy.Controller) error {
		counter := metrics.New("")
		counter.AddZone(".")
		dnsserver.GetConfig(c).AddPlugin(func(next plugin.Handler) plugin.Handler {
			counter.Next = next
			return counter
		})
		return nil
	})
}
