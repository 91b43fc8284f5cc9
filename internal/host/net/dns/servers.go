package dns

import (
	"net/netip"

	"kelp/internal/host/net/resolvconf"
)

// maxServers is as many as the C library uses.
const maxServers = 3

// Servers are where to send a query.
type Servers struct {
	Addresses []netip.AddrPort
	TCPOnly   bool
}

// HostServers returns the servers that the host's resolv.conf names right now.
// Reading it anew costs less than a query, and can miss no change.
func HostServers() Servers { return serversOf(resolvconf.Read(resolvconf.Path)) }

// serversOf falls back to loopback, as the C library does.
func serversOf(f resolvconf.File) Servers {
	servers := Servers{TCPOnly: f.TCPOnly}
	if len(f.Servers) == 0 {
		f.Servers = []netip.Addr{netip.MustParseAddr("127.0.0.1")}
	}
	for _, a := range f.Servers[:min(len(f.Servers), maxServers)] {
		servers.Addresses = append(servers.Addresses, netip.AddrPortFrom(a, 53))
	}
	return servers
}
