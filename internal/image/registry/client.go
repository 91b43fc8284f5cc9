package registry

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/net/http/httpproxy"

	"kelp/internal/layout"
	"kelp/internal/net/addrs"
)

// Client tells a puller in the node where to ask for an image, and how.
type Client struct {
	settings *Settings
	socket   string
	proxy    func(*url.URL) (*url.URL, error)
	// direct has a transport for each registry with its own authority, and one
	// under "" for the rest.
	direct map[string]*http.Transport
	relay  *http.Transport
}

// Endpoint is one place to ask for an image.
type Endpoint struct {
	// URL is the root of the API, which ends in /v2.
	URL   *url.URL
	Login Login
	HTTP  *http.Client
}

// NewClient returns the client of a node. The cluster's own addresses and names
// never go through the proxy.
func NewClient(s *Settings, cluster addrs.Plan) (*Client, error) {
	exempt := []string{s.Proxy.NoProxy, addrs.HostName, ".svc", ".cluster.local"}
	for _, f := range cluster.Families() {
		exempt = append(exempt, f.Pods.String(), f.Services.String(), f.Nodes.String())
	}
	proxy := httpproxy.Config{HTTPProxy: s.Proxy.HTTP, HTTPSProxy: s.Proxy.HTTPS, NoProxy: strings.Join(exempt, ",")}
	c := &Client{settings: s, socket: layout.Sockets + "/" + layout.RegistrySocketName, proxy: proxy.ProxyFunc()}
	c.relay = newTransport(func(ctx context.Context, _, _ string) (net.Conn, error) { return c.dialRelay(ctx) }, nil)
	c.direct = map[string]*http.Transport{"": newTransport(c.dial, nil)}
	for name, r := range s.Registries {
		if r.CA != nil {
			trust, err := trusting(r.CA)
			if err != nil {
				return nil, err
			}
			c.direct[name] = newTransport(c.dial, trust)
		}
	}
	for _, t := range c.direct {
		t.Proxy = func(r *http.Request) (*url.URL, error) { return c.proxy(r.URL) }
	}
	return c, nil
}

// Endpoints lists where to ask for a repository, such as docker.io/library/nginx,
// in order. A pod's login wins over the user's, and goes to no mirror.
func (c *Client) Endpoints(repository string, pod Login) []Endpoint {
	name, path, _ := strings.Cut(canonical(repository), "/")
	route := &router{client: c, direct: c.direct[name], loopback: map[string]bool{}}
	if route.direct == nil {
		route.direct = c.direct[""]
	}
	roots := c.settings.apiRoots(name)
	var all []Endpoint
	for i, root := range roots {
		login := c.settings.login(root.Host + "/" + path)
		if password, ok := root.User.Password(); ok {
			login = Login{root.User.Username(), password}
		}
		if i == len(roots)-1 && pod != (Login{}) {
			login = pod
		}
		all = append(all, Endpoint{URL: root, Login: login, HTTP: &http.Client{Transport: route}})
	}
	return all
}

// router sends the requests of one pull to the relay or out through the network.
type router struct {
	client *Client
	direct *http.Transport

	mu       sync.Mutex
	loopback map[string]bool
}

func (r *router) RoundTrip(req *http.Request) (*http.Response, error) {
	if !r.isLoopback(req) {
		return r.direct.RoundTrip(req)
	}
	relayed := req.Clone(req.Context())
	relayed.Header.Set(schemeHeader, req.URL.Scheme)
	relayed.URL.Scheme, relayed.URL.Host, relayed.Host = "http", "relay", req.URL.Host
	resp, err := r.client.relay.RoundTrip(relayed)
	if err != nil {
		return nil, err
	}
	if err := relayError(resp); err != nil {
		resp.Body.Close()
		return nil, err
	}
	resp.Request = req
	return resp, nil
}

func (r *router) isLoopback(req *http.Request) bool {
	host := req.URL.Hostname()
	if isLocalName(host) {
		return true
	}
	// Behind a proxy, outside names often cannot be resolved, and slowly so.
	if proxy, _ := r.client.proxy(req.URL); proxy != nil {
		return false
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if _, known := r.loopback[host]; !known {
		r.loopback[host] = resolvesToLoopback(req.Context(), host)
	}
	return r.loopback[host]
}

// dial connects through the node's network, or through the relay to a proxy on
// the host's loopback.
func (c *Client) dial(ctx context.Context, network, address string) (net.Conn, error) {
	if host, _, _ := net.SplitHostPort(address); !c.settings.Proxy.isAt(address) || !resolvesToLoopback(ctx, host) {
		return (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, network, address)
	}
	conn, err := c.dialRelay(ctx)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	req := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: address}, Host: address}
	if err = req.Write(conn); err == nil {
		// No proxy speaks first, so the buffer takes nothing but the answer.
		var resp *http.Response
		if resp, err = http.ReadResponse(bufio.NewReader(conn), req); err == nil {
			err = relayError(resp)
		}
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

func (c *Client) dialRelay(ctx context.Context) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", c.socket)
	if err != nil {
		return nil, fmt.Errorf("reach the host's loopback: %w", err)
	}
	return conn, nil
}

// relayError returns the error in an answer that the relay itself made.
func relayError(resp *http.Response) error {
	if problem := resp.Header.Get(errorHeader); problem != "" {
		return errors.New("on the host: " + problem)
	}
	return nil
}

func isLocalName(host string) bool {
	host = strings.ToLower(strings.TrimSuffix(host, "."))
	return host == "localhost" || strings.HasSuffix(host, ".localhost")
}

// resolvesToLoopback holds for the host too, whose /etc/hosts the node has.
func resolvesToLoopback(ctx context.Context, host string) bool {
	if isLocalName(host) {
		return true
	}
	ips, _ := net.DefaultResolver.LookupIP(ctx, "ip", host)
	return slices.ContainsFunc(ips, net.IP.IsLoopback)
}

const dialTimeout = 30 * time.Second

func newTransport(dial func(context.Context, string, string) (net.Conn, error), trust *tls.Config) *http.Transport {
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

// trusting adds an authority to the system's.
func trusting(ca []byte) (*tls.Config, error) {
	pool, err := x509.SystemCertPool()
	if err != nil {
		return nil, fmt.Errorf("read the system's certificate authorities: %w", err)
	}
	pool.AppendCertsFromPEM(ca)
	return &tls.Config{RootCAs: pool}, nil
}
