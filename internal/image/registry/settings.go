// Package registry is a node's way to image registries. On the host, Files
// gathers the user's mirrors, authorities, proxy and logins, and Serve relays
// registry reads to the host's loopback. In the node, Client acts on both.
// The relay is a socket that no pod is given, so pods gain nothing from it.
package registry

import (
	"cmp"
	"context"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/url"
	"os"
	"slices"
	"strings"

	"kelp/internal/config"
	"kelp/internal/layout"
	"kelp/internal/plan"
)

const (
	// maxFileSize bounds each file that is read from the host.
	maxFileSize = 4 << 20
	dockerHub   = "docker.io"
)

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

// Files returns what a node needs to pull images as cfg and the user's
// environment say, and notes for the user on what had to be left out.
func Files(ctx context.Context, cfg config.Images, env []string) (plan.Files, []string, error) {
	s := Settings{Registries: map[string]Registry{}}
	for _, name := range slices.Sorted(maps.Keys(cfg.Registries)) {
		given := cfg.Registries[name]
		r := Registry{Mirrors: given.Mirrors, PlainHTTP: given.PlainHTTP}
		if given.CA != "" {
			var err error
			if r.CA, err = readFile(given.CA); err == nil && !x509.NewCertPool().AppendCertsFromPEM(r.CA) {
				err = fmt.Errorf("%s holds no PEM certificate", given.CA)
			}
			if err != nil {
				return nil, nil, &config.FieldError{Path: "images.registries." + name + ".ca", Problem: err.Error()}
			}
		}
		s.Registries[canonical(name)] = r
	}
	var notes []string
	s.Proxy, notes = proxyFrom(env)
	if cfg.HostCredentials {
		logins, more, err := hostLogins(ctx, env)
		if err != nil {
			return nil, nil, &config.FieldError{Path: "images.hostCredentials", Problem: err.Error()}
		}
		s.Logins, notes = logins, append(notes, more...)
	}
	data, err := json.Marshal(s)
	return plan.Files{layout.Registries: {Data: data, Secret: true}}, notes, err
}

// Load reads the settings from inside the node.
func Load() (*Settings, error) {
	data, err := os.ReadFile(layout.Registries)
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, err
	}
	return parse(data)
}

func parse(data []byte) (*Settings, error) {
	var s Settings
	if len(data) > 0 {
		if err := json.Unmarshal(data, &s); err != nil {
			return nil, fmt.Errorf("read %s: %w", layout.Registries, err)
		}
	}
	return &s, nil
}

// proxyFrom reads the proxy variables. A note never quotes a value, which may
// hold a password.
func proxyFrom(env []string) (p Proxy, notes []string) {
	either := func(name string) string { return cmp.Or(lookup(env, name), lookup(env, strings.ToLower(name))) }
	read := func(name string) string {
		value := strings.TrimSpace(either(name))
		if value == "" {
			return ""
		}
		if !strings.Contains(value, "://") {
			value = "http://" + value
		}
		u, err := url.Parse(value)
		if err != nil || u.Hostname() == "" || defaultPorts[u.Scheme] == "" {
			notes = append(notes, name+" is not an http, https or socks5 URL, so image pulls do not use it")
			return ""
		}
		u.Host = hostPort(u)
		return u.String()
	}
	p = Proxy{HTTP: read("HTTP_PROXY"), HTTPS: read("HTTPS_PROXY"), NoProxy: either("NO_PROXY")}
	return p, notes
}

// isAt reports whether one of the proxies is at HOST:PORT.
func (p Proxy) isAt(address string) bool {
	return slices.ContainsFunc([]string{p.HTTP, p.HTTPS}, func(proxy string) bool {
		u, err := url.Parse(proxy)
		return proxy != "" && err == nil && u.Host == address
	})
}

var defaultPorts = map[string]string{"http": "80", "https": "443", "socks5": "1080", "socks5h": "1080"}

func hostPort(u *url.URL) string {
	return net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), defaultPorts[u.Scheme]))
}

// apiRoots returns where to ask for a registry's images: its mirrors, then itself.
func (s *Settings) apiRoots(name string) []*url.URL {
	r := s.Registries[name]
	var roots []*url.URL
	for _, mirror := range r.Mirrors {
		if u, err := url.Parse(mirror); err == nil { // The config's check has parsed it.
			u.Path = strings.TrimSuffix(strings.TrimRight(u.Path, "/"), "/v2") + "/v2"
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

// canonical spells a registry, or a path in one, as image references do.
func canonical(name string) string {
	host, path, _ := strings.Cut(name, "/")
	if host = strings.ToLower(host); host == "index.docker.io" || host == "registry-1.docker.io" {
		host = dockerHub
	}
	return strings.TrimRight(host+"/"+path, "/")
}

func lookup(env []string, name string) string {
	for _, entry := range slices.Backward(env) {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			return value
		}
	}
	return ""
}

// readFile reads a small text file, without its byte order mark.
func readFile(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, maxFileSize+1))
	if len(data) > maxFileSize {
		return nil, fmt.Errorf("%s is larger than %d MiB", path, maxFileSize>>20)
	}
	return []byte(strings.TrimPrefix(string(data), "\ufeff")), err
}
