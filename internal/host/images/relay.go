package images

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/net/netutil"
	"golang.org/x/sys/unix"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/contract/registries"
	"kelp/internal/sys/unixsock"
)

const maxConnections = 256

// Relay passes a node's registry reads to the host itself.
type Relay struct {
	closed Closed
	// current has the newest settings. A request ends with those that it began with.
	current atomic.Pointer[handler]

	// These are the token services and the redirects that registries have named.
	tokenServices, redirects referrals

	mu sync.Mutex
	// tunnels has the address of each open connection to a proxy.
	tunnels map[net.Conn]string
}

// NewRelay makes a relay with its first settings.
func NewRelay(s registries.Settings, closed Closed) (*Relay, error) {
	r := &Relay{closed: closed, tunnels: map[net.Conn]string{}}
	return r, r.Change(plan.Change{Step: plan.Apply, Settings: plan.Settings{Registries: s}})
}

// Change acts on a change of the settings. It ends the tunnels to a proxy that they no longer name.
func (r *Relay) Change(c plan.Change) error {
	h, err := r.newHandler(&c.Settings.Registries)
	if err != nil || c.Step == plan.Check {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.current.Store(h)
	for conn, address := range r.tunnels {
		if !h.proxy.IsAt(address) {
			conn.Close()
		}
	}
	return nil
}

// Serve relays until ctx ends. sockets is the node's nodefs.Sockets.
func (r *Relay) Serve(ctx context.Context, sockets *os.File) error {
	l, err := unixsock.Listen(sockets, nodefs.RegistrySocketName)
	if err != nil {
		return fmt.Errorf("listen for image pulls: %w", err)
	}
	return Serve(ctx, l, http.HandlerFunc(func(w http.ResponseWriter, in *http.Request) { r.current.Load().ServeHTTP(w, in) }))
}

// Serve answers requests about images until ctx ends, with limits on what a client can hold.
func Serve(ctx context.Context, l net.Listener, handler http.Handler) error {
	server := &http.Server{
		Handler:           handler,
		BaseContext:       func(net.Listener) context.Context { return ctx },
		ReadHeaderTimeout: time.Minute,
		IdleTimeout:       time.Minute,
		MaxHeaderBytes:    64 << 10,
	}
	defer context.AfterFunc(ctx, func() { server.Close() })()
	if err := server.Serve(netutil.LimitListener(l, maxConnections)); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// handler trusts nothing that the node sends. It makes each request anew, and
// itself speaks TLS, so that it sees what is asked.
type handler struct {
	*Relay
	proxy registries.Proxy
	// prefixes has the API roots of mirrors that are not at /v2, by host.
	prefixes map[string][]string
	// verified has a transport for each host with a configured authority.
	verified map[string]*http.Transport
	// unverified serves the rest: like Docker and containerd, kelp takes any
	// certificate on loopback, or none.
	unverified *http.Transport
	// atAddress has the transports for the host's other addresses, by registry.
	atAddress map[string]*http.Transport
}

func (r *Relay) newHandler(s *registries.Settings) (*handler, error) {
	atAddress, err := s.Transports(r.closed.dial)
	if err != nil {
		return nil, err
	}
	h := &handler{
		Relay:      r,
		atAddress:  atAddress,
		proxy:      s.Proxy,
		prefixes:   map[string][]string{},
		verified:   map[string]*http.Transport{},
		unverified: registries.NewTransport(dialLoopback, &tls.Config{InsecureSkipVerify: true}),
	}
	for name, registry := range s.Registries {
		for _, root := range s.APIRoots(name) {
			h.prefixes[root.Host] = append(h.prefixes[root.Host], root.Path)
			if registry.CA != nil {
				trust, err := registries.Trusting(registry.CA)
				if err != nil {
					return nil, err
				}
				h.verified[root.Host] = registries.NewTransport(dialLoopback, trust)
			}
		}
	}
	return h, nil
}

var (
	readPath = regexp.MustCompile(`^(/[a-z0-9][a-z0-9._-]*)+/(manifests/\w[\w.-]*|(manifests|blobs)/[a-z0-9]+:[0-9a-f]{32,})$`)
	// passedHeaders are all that a read needs.
	passedHeaders = []string{"Accept", "Accept-Encoding", "Authorization", "Range", "User-Agent"}
)

func (h *handler) ServeHTTP(w http.ResponseWriter, in *http.Request) {
	target := &url.URL{Scheme: in.Header.Get(registries.SchemeHeader), Host: in.Host, Path: in.URL.Path, RawQuery: in.URL.RawQuery}
	switch {
	case in.Method == http.MethodOptions:
		h.closed.answer(w, in.Host)
	case in.Method == http.MethodConnect && h.proxy.IsAt(in.Host):
		h.tunnel(w, in)
	case in.Method == http.MethodPost && h.tokenServices.has(target):
		h.exchangeToken(w, in, target)
	case (in.Method == http.MethodGet || in.Method == http.MethodHead) && (h.isRead(target) || h.tokenServices.has(target) || h.redirects.has(target)):
		h.forward(w, in, newRequest(in, in.Method, target))
	default:
		fail(w, http.StatusForbidden, fmt.Errorf("%s %s%s is not a registry read, and the node may ask nothing else of the host", in.Method, in.Host, target.EscapedPath()))
	}
}

// isRead reports whether u is a manifest or a blob.
func (h *handler) isRead(u *url.URL) bool {
	query, err := url.ParseQuery(u.RawQuery)
	query.Del("ns") // It tells a mirror which registry is meant.
	if err != nil || len(query) > 0 || u.Path != path.Clean(u.Path) {
		return false
	}
	return slices.ContainsFunc(append([]string{"/v2"}, h.prefixes[u.Host]...), func(prefix string) bool {
		rest, ok := strings.CutPrefix(u.Path, prefix)
		return ok && readPath.MatchString(rest)
	})
}

// newRequest makes a request with those of in's headers that may pass.
func newRequest(in *http.Request, method string, target *url.URL) *http.Request {
	out := (&http.Request{Method: method, URL: target, Header: http.Header{}}).WithContext(in.Context())
	for _, name := range passedHeaders {
		if values := in.Header.Values(name); values != nil {
			out.Header[name] = values
		}
	}
	return out
}

func (h *handler) forward(w http.ResponseWriter, in, out *http.Request) {
	resp, err := h.send(out, in.Header.Get(registries.RegistryHeader))
	if err != nil {
		fail(w, http.StatusBadGateway, err)
		return
	}
	defer resp.Body.Close()
	if h.isRead(out.URL) {
		h.noteReferrals(in, out.URL, resp.Header)
	}
	maps.Copy(w.Header(), resp.Header)
	w.Header().Del(registries.ErrorHeader)
	w.WriteHeader(resp.StatusCode)
	if _, err := io.Copy(w, resp.Body); err != nil {
		panic(http.ErrAbortHandler) // The client must not take a part for the whole.
	}
}

func (h *handler) send(out *http.Request, registry string) (*http.Response, error) {
	if registry != "" {
		return cmp.Or(h.atAddress[registry], h.atAddress[""]).RoundTrip(out)
	}
	if transport := h.verified[out.URL.Host]; transport != nil {
		return transport.RoundTrip(out)
	}
	resp, err := h.unverified.RoundTrip(out)
	_, noTLS := errors.AsType[tls.RecordHeaderError](err)
	if out.URL.Scheme == "https" && (noTLS || (out.URL.Port() == "" && errors.Is(err, unix.ECONNREFUSED))) {
		out = out.Clone(out.Context())
		if out.URL.Scheme = "http"; out.GetBody != nil {
			out.Body, _ = out.GetBody() // It is in memory.
		}
		return h.unverified.RoundTrip(out)
	}
	return resp, err
}

// tunnel joins the node to the user's proxy.
func (r *Relay) tunnel(w http.ResponseWriter, in *http.Request) {
	proxy, err := r.closed.dial(in.Context(), "tcp", in.Host)
	if err != nil {
		fail(w, http.StatusBadGateway, err)
		return
	}
	defer proxy.Close()
	if !r.addTunnel(proxy, in.Host) {
		fail(w, http.StatusForbidden, fmt.Errorf("%s is no longer the proxy", in.Host))
		return
	}
	defer r.removeTunnel(proxy)
	node, _, err := http.NewResponseController(w).Hijack()
	if err != nil {
		fail(w, http.StatusInternalServerError, err)
		return
	}
	defer node.Close()
	defer context.AfterFunc(in.Context(), func() { node.Close() })()
	if _, err := io.WriteString(node, "HTTP/1.1 200 OK\r\n\r\n"); err == nil {
		join(node, proxy)
	}
}

func (r *Relay) addTunnel(conn net.Conn, address string) (allowed bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if allowed = r.current.Load().proxy.IsAt(address); allowed {
		r.tunnels[conn] = address
	}
	return allowed
}

func (r *Relay) removeTunnel(conn net.Conn) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.tunnels, conn)
}

func fail(w http.ResponseWriter, status int, err error) {
	w.Header().Set(registries.ErrorHeader, err.Error())
	w.WriteHeader(status)
}

// dialLoopback connects to the host's loopback, and to nothing else whatever
// the name resolves to.
func dialLoopback(ctx context.Context, network, address string) (net.Conn, error) {
	dialer := net.Dialer{Timeout: registries.DialTimeout, Control: func(_, resolved string, _ syscall.RawConn) error {
		if to, err := netip.ParseAddrPort(resolved); err != nil || !to.Addr().IsLoopback() {
			return errors.New("the relay reaches only loopback")
		}
		return nil
	}}
	host, port, _ := net.SplitHostPort(address)
	if !registries.IsLocalName(host) {
		return dialer.DialContext(ctx, network, address)
	}
	// These names mean loopback even where /etc/hosts does not say so.
	conn, err := dialer.DialContext(ctx, network, "127.0.0.1:"+port)
	if err != nil {
		if conn, err := dialer.DialContext(ctx, network, "[::1]:"+port); err == nil {
			return conn, nil
		}
	}
	return conn, err
}

// join copies both ways until either side ends.
func join(a, b net.Conn) {
	go func() {
		_, _ = io.Copy(a, b)
		a.Close()
	}()
	_, _ = io.Copy(b, a)
	b.Close()
}
