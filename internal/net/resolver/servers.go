package resolver

import (
	"net/netip"

	"kelp/internal/net/resolvconf"
)

// maxServers is as many as the C library uses.
const maxServers = 3

// HostServers returns the servers that the resolv.conf at path names right now.
// Reading it anew costs less than a query, and can miss no change.
func HostServers(path string) []netip.AddrPort { return serversOf(resolvconf.Read(path)) }

// serversOf falls back to loopback, as the C library does.
func serversOf(f resolvconf.File) (servers []netip.AddrPort) {
	for _, a := range f.Servers[:min(len(f.Servers), maxServers)] {
		servers = append(servers, netip.AddrPortFrom(a, 53))
	}
	if len(servers) == 0 {
		return []netip.AddrPort{netip.MustParseAddrPort("127.0.0.1:53")}
	}
	return servers
}
