package registries

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"net/http"
	"strings"
	"time"

	"kelp/internal/contract/addrs"
)

// The headers by which the node and the host's relay speak of a request.
const (
	// SchemeHeader carries the scheme of a relayed request.
	SchemeHeader = "Kelp-Scheme"
	// RegistryHeader marks a request for one of the host's own addresses, and
	// names the registry whose authority it trusts.
	RegistryHeader = "Kelp-Registry"
	// ErrorHeader marks an answer as the relay's own, and gives the cause.
	ErrorHeader = "Kelp-Error"
)

// IsLocalName reports whether a name means the host's loopback, whatever it resolves to.
func IsLocalName(host string) bool {
	host = strings.ToLower(strings.TrimSuffix(host, "."))
	return host == "localhost" || strings.HasSuffix(host, ".localhost") || host == addrs.HostName
}

// DialTimeout bounds the wait for a connection.
const DialTimeout = 30 * time.Second

// NewTransport returns a transport for pulls. trust may be nil.
func NewTransport(dial func(context.Context, string, string) (net.Conn, error), trust *tls.Config) *http.Transport {
	return &http.Transport{
		DialContext:           dial,
		TLSClientConfig:       trust,
		DisableCompression:    true,
		MaxIdleConnsPerHost:   4,
		IdleConnTimeout:       30 * time.Second,
		TLSHandshakeTimeout:   30 * time.Second,
		ResponseHeaderTimeout: 2 * time.Minute,
	}
}

// Trusting adds an authority to the system's.
func Trusting(ca []byte) (*tls.Config, error) {
	pool, err := x509.SystemCertPool()
	if err != nil {
		return nil, fmt.Errorf("read the system's certificate authorities: %w", err)
	}
	pool.AppendCertsFromPEM(ca)
	return &tls.Config{RootCAs: pool}, nil
}

// Transports has one for each registry with its own authority, and one under "" for the rest.
func (s *Settings) Transports(dial func(context.Context, string, string) (net.Conn, error)) (map[string]*http.Transport, error) {
	all := map[string]*http.Transport{"": NewTransport(dial, nil)}
	for name, r := range s.Registries {
		if r.CA != nil {
			trust, err := Trusting(r.CA)
			if err != nil {
				return nil, err
			}
			all[name] = NewTransport(dial, trust)
		}
	}
	return all, nil
}
