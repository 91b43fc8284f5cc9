// Package registry is a node's way to image registries: through its network, or
// through the host's relay.
package registry

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"sync"

	"golang.org/x/net/http/httpproxy"

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/registries"
	"kelp/internal/node/containerd/hoststore"
)

// Client tells a puller in the node where to ask for an image, and how.
type Client struct {
	settings *registries.Settings
	socket   string
	// host is the address that the node's DNS gives for the host's loopback.
	host  netip.Addr
	proxy func(*url.URL) (*url.URL, error)
	// direct has a transport for each registry with its own authority, and one
	// under "" for the rest.
	direct map[string]*http.Transport
	relay  *http.Transport
	cache  hoststore.Client
}

// Endpoint is one place to ask for an image.
type Endpoint struct {
	// URL is the root of the API, such as /v2.
	URL   *url.URL
	Login registries.Login
	HTTP  *http.Client
}

// NewClient returns the client of a node. The cluster's own addresses and names
// never go through the proxy.
func NewClient(s *registries.Settings, cluster addrs.Plan) (*Client, error) {
	exempt := []string{s.Proxy.NoProxy, addrs.HostName, ".svc", ".cluster.local"}
	for _, f := range cluster.Families() {
		exempt = append(exempt, f.Pods.String(), f.Services.String(), f.Nodes.String())
	}
	proxy := httpproxy.Config{HTTPProxy: s.Proxy.HTTP, HTTPSProxy: s.Proxy.HTTPS, NoProxy: strings.Join(exempt, ",")}
	c := &Client{settings: s, host: cluster.IPv4.Host(), socket: nodefs.Sockets + "/" + nodefs.RegistrySocketName, proxy: proxy.ProxyFunc()}
	c.cache = hoststore.NewClient(hoststore.NodeSocket)
	c.relay = registries.NewTransport(func(ctx context.Context, _, _ string) (net.Conn, error) { return c.dialRelay(ctx) }, nil)
	var err error
	if c.direct, err = s.Transports(c.dial); err != nil {
		return nil, err
	}
	for _, t := range c.direct {
		t.Proxy = func(r *http.Request) (*url.URL, error) { return c.proxy(r.URL) }
	}
	return c, nil
}

// Endpoints lists where to ask for a repository, such as docker.io/library/nginx,
// in order. A pod's login wins over the user's, and goes to no mirror.
func (c *Client) Endpoints(repository string, pod registries.Login) []Endpoint {
	name, _, _ := strings.Cut(registries.Canonical(repository), "/")
	if e, ok := clusterRegistry(name); ok {
		return []Endpoint{e}
	}
	return c.OwnEndpoints(repository, pod)
}

// OwnEndpoints is Endpoints, but looks for the cluster's registry on this node's host.
func (c *Client) OwnEndpoints(repository string, pod registries.Login) []Endpoint {
	name, path, _ := strings.Cut(registries.Canonical(repository), "/")
	route := &router{client: c, registry: name, direct: c.direct[name], ways: map[string]way{}}
	if route.direct == nil {
		route.direct = c.direct[""]
	}
	roots := c.settings.APIRoots(name)
	var all []Endpoint
	for i, root := range roots {
		login := c.settings.Login(root.Host + "/" + path)
		if password, ok := root.User.Password(); ok {
			login = registries.Login{Username: root.User.Username(), Secret: password}
		}
		if i == len(roots)-1 && pod != (registries.Login{}) {
			login = pod
		}
		all = append(all, Endpoint{URL: root, Login: login, HTTP: &http.Client{Transport: route}})
	}
	return all
}

// router sends the requests of one pull to the relay or out through the network.
type router struct {
	client   *Client
	registry string
	direct   *http.Transport

	mu   sync.Mutex
	ways map[string]way
}

func (r *router) RoundTrip(req *http.Request) (*http.Response, error) {
	way := r.wayFor(req)
	if way == overNetwork {
		return r.direct.RoundTrip(req)
	}
	relayed := req.Clone(req.Context())
	relayed.Header.Set(registries.SchemeHeader, req.URL.Scheme)
	if way == toHostAddress {
		relayed.Header.Set(registries.RegistryHeader, r.registry)
	}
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

func (r *router) wayFor(req *http.Request) way {
	if registries.IsLocalName(req.URL.Hostname()) {
		return toLoopback
	}
	// Behind a proxy, outside names often cannot be resolved, and slowly so.
	if proxy, _ := r.client.proxy(req.URL); proxy != nil {
		return overNetwork
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	address := registries.HostPort(req.URL)
	if _, known := r.ways[address]; !known {
		r.ways[address] = r.client.wayTo(req.Context(), address)
	}
	return r.ways[address]
}

// dial connects through the node's network, or through the relay to a proxy on
// the host.
func (c *Client) dial(ctx context.Context, network, address string) (net.Conn, error) {
	if !c.settings.Proxy.IsAt(address) || c.wayTo(ctx, address) == overNetwork {
		return (&net.Dialer{Timeout: registries.DialTimeout}).DialContext(ctx, network, address)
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
	if problem := resp.Header.Get(registries.ErrorHeader); problem != "" {
		return errors.New("on the host: " + problem)
	}
	return nil
}
