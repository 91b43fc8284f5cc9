package resolver

import (
	"io"
	"net/netip"
	"os"
	"strings"
)

const (
	// maxServers is as many as the C library uses.
	maxServers = 3
	maxFile    = 64 << 10
)

// HostServers returns the servers that the resolv.conf at path names right now.
// Reading it anew costs less than a query, and can miss no change.
func HostServers(path string) []netip.AddrPort {
	var text []byte
	if f, err := os.Open(path); err == nil {
		text, _ = io.ReadAll(io.LimitReader(f, maxFile))
		f.Close()
	}
	return parseServers(string(text))
}

// parseServers falls back to loopback, as the C library does.
func parseServers(text string) []netip.AddrPort {
	var servers []netip.AddrPort
	for line := range strings.Lines(strings.TrimPrefix(text, "\uFEFF")) {
		if comment := strings.IndexAny(line, "#;"); comment >= 0 {
			line = line[:comment]
		}
		if words := strings.Fields(line); len(words) >= 2 && words[0] == "nameserver" && len(servers) < maxServers {
			if a, err := netip.ParseAddr(words[1]); err == nil {
				servers = append(servers, netip.AddrPortFrom(a, 53))
			}
		}
	}
	if len(servers) == 0 {
		return []netip.AddrPort{netip.MustParseAddrPort("127.0.0.1:53")}
	}
	return servers
}
