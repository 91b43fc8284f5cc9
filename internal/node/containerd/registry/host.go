package registry

import (
	"context"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strconv"

	"kelp/internal/contract/registries"
)

// The host's own addresses are closed to the node, as its loopback is, so a pull
// from one goes through the relay too. Unlike on loopback, the registry's
// certificate is checked there as on any other host.

// A way is how the node reaches a server.
type way int

const (
	overNetwork way = iota
	toLoopback
	toHostAddress
)

// wayTo resolves HOST:PORT as the host would.
func (c *Client) wayTo(ctx context.Context, address string) way {
	host, portText, _ := net.SplitHostPort(address)
	if registries.IsLocalName(host) {
		return toLoopback
	}
	ips, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	port, _ := strconv.ParseUint(portText, 10, 16)
	switch {
	case slices.ContainsFunc(ips, func(ip netip.Addr) bool { return ip.IsLoopback() || ip.Unmap() == c.host }):
		return toLoopback
	case slices.ContainsFunc(ips, func(ip netip.Addr) bool { return c.isClosed(ctx, netip.AddrPortFrom(ip.Unmap(), uint16(port))) }):
		return toHostAddress
	}
	return overNetwork
}

func (c *Client) isClosed(ctx context.Context, to netip.AddrPort) bool {
	question := &http.Request{Method: http.MethodOptions, URL: &url.URL{Scheme: "http", Host: "relay"}, Host: to.String(), Header: http.Header{}}
	resp, err := c.relay.RoundTrip(question.WithContext(ctx))
	if err != nil {
		return false
	}
	resp.Body.Close()
	return resp.StatusCode == http.StatusNoContent
}
