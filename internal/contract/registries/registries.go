// Package registries is what a node is told of image registries, and how it asks
// the host to relay a pull.
package registries

import (
	"bytes"
	"cmp"
	"maps"
	"net"
	"net/url"
	"slices"
	"strings"
)

const dockerHub = "docker.io"

// Settings is all that a node knows about registries. It holds secrets.
type Settings struct {
	Registries map[string]Registry `json:"registries,omitempty"`
	Proxy      Proxy               `json:"proxy,omitzero"`
	// Logins are keyed by a registry, or by a registry and the start of a
	// repository's path.
	Logins map[string]Login `json:"logins,omitempty"`
}

// Registry is config.Registry with the authority read.
type Registry struct {
	Mirrors   []string `json:"mirrors,omitempty"`
	CA        []byte   `json:"ca,omitempty"`
	PlainHTTP bool     `json:"plainHTTP,omitempty"`
}

// Proxy holds the proxy variables, each URL with its scheme and port.
type Proxy struct {
	HTTP    string `json:"http,omitempty"`
	HTTPS   string `json:"https,omitempty"`
	NoProxy string `json:"noProxy,omitempty"`
}

// Changed names what differs in next, but for what the config shows. It names no secret.
func (s Settings) Changed(next Settings) (names []string) {
	for _, name := range slices.Sorted(maps.Keys(next.Registries)) {
		if old, now := s.Registries[name].CA, next.Registries[name].CA; old != nil && now != nil && !bytes.Equal(old, now) {
			names = append(names, "the authority of "+name)
		}
	}
	if s.Proxy != next.Proxy && next.Proxy == (Proxy{}) {
		names = append(names, "no proxy for pulls")
	} else if s.Proxy != next.Proxy {
		names = append(names, "the proxy for pulls")
	}
	for _, key := range slices.Sorted(maps.Keys(next.Logins)) {
		if s.Logins[key] != next.Logins[key] {
			names = append(names, "the login for "+key)
		}
	}
	for _, key := range slices.Sorted(maps.Keys(s.Logins)) {
		if _, stays := next.Logins[key]; !stays {
			names = append(names, "no login for "+key)
		}
	}
	return names
}

// IsAt reports whether one of the proxies is at HOST:PORT.
func (p Proxy) IsAt(address string) bool {
	return slices.ContainsFunc([]string{p.HTTP, p.HTTPS}, func(proxy string) bool {
		u, err := url.Parse(proxy)
		return proxy != "" && err == nil && u.Host == address
	})
}

// DefaultPorts has the port of each scheme that a registry or a proxy may use.
var DefaultPorts = map[string]string{"http": "80", "https": "443", "socks5": "1080", "socks5h": "1080"}

// HostPort is a URL's HOST:PORT, also if it names no port.
func HostPort(u *url.URL) string {
	return net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), DefaultPorts[u.Scheme]))
}

// APIRoots returns where to ask for a registry's images: its mirrors, then itself.
func (s *Settings) APIRoots(name string) []*url.URL {
	r := s.Registries[name]
	var roots []*url.URL
	for _, mirror := range r.Mirrors {
		if u, err := url.Parse(mirror); err == nil { // The config's check has parsed it.
			// A path with /v2 in it, such as Harbor's /v2/PROJECT, is the API's root already.
			if u.Path = strings.TrimRight(u.Path, "/"); !strings.Contains(u.Path+"/", "/v2/") {
				u.Path += "/v2"
			}
			roots = append(roots, u)
		}
	}
	own := &url.URL{Scheme: "https", Host: name, Path: "/v2"}
	if name == dockerHub {
		own.Host = "registry-1.docker.io"
	}
	if r.PlainHTTP {
		own.Scheme = "http"
	}
	return append(roots, own)
}

// Canonical spells a registry, or a path in one, as image references do.
func Canonical(name string) string {
	host, path, _ := strings.Cut(name, "/")
	if host = strings.ToLower(host); host == "index.docker.io" || host == "registry-1.docker.io" {
		host = dockerHub
	}
	return strings.TrimRight(host+"/"+path, "/")
}
