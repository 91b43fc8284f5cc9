package registry

import (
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
	"syscall"
	"time"

	"golang.org/x/net/netutil"
	"golang.org/x/sys/unix"

	"kelp/internal/layout"
	"kelp/internal/plan"
	"kelp/internal/unixsock"
)

const (
	// schemeHeader carries the scheme of a relayed request.
	schemeHeader = "Kelp-Scheme"
	// errorHeader marks an answer as the relay's own, and gives the cause.
	errorHeader = "Kelp-Error"

	maxConnections = 256
	maxReferrals   = 256
)

// Serve relays a node's registry reads to the host's loopback, until ctx ends.
// sockets is the node's layout.Sockets, and files has what Files returned.
func Serve(ctx context.Context, sockets *os.File, files plan.Files) error {
	settings, err := parse(files[layout.Registries].Data)
	if err != nil {
		return err
	}
	handler, err := newRelay(settings)
	if err != nil {
		return err
	}
	l, err := unixsock.Listen(sockets, layout.RegistrySocketName)
	if err != nil {
		return fmt.Errorf("listen for image pulls: %w", err)
	}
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

// relay trusts nothing that the node sends. It makes each request anew, and
// itself speaks TLS, so that it sees what is asked.
type relay struct {
	proxy Proxy
	// prefixes has the API roots of mirrors that are not at /v2, by host.
	prefixes map[string][]string
	// verified has a transport for each host with a configured authority.
	verified map[string]*http.Transport
	// unverified serves the rest: like Docker and containerd, kelp takes any
	// certificate on loopback, or none.
	unverified *http.Transport

	mu sync.Mutex
	// referrals are the token services and redirects that registries have named.
	referrals []string
}

func newRelay(s *Settings) (*relay, error) {
	r := &relay{
		proxy:      s.Proxy,
		prefixes:   map[string][]string{},
		verified:   map[string]*http.Transport{},
		unverified: newTransport(dialLoopback, &tls.Config{InsecureSkipVerify: true}),
	}
	for name, registry := range s.Registries {
		for _, root := range s.apiRoots(name) {
			r.prefixes[root.Host] = append(r.prefixes[root.Host], root.Path)
			if registry.CA != nil {
				trust, err := trusting(registry.CA)
				if err != nil {
					return nil, err
				}
				r.verified[root.Host] = newTransport(dialLoopback, trust)
			}
		}
	}
	return r, nil
}

var (
	readPath = regexp.MustCompile(`^(/[a-z0-9][a-z0-9._-]*)+/(manifests/\w[\w.-]*|(manifests|blobs)/[a-z0-9]+:[0-9a-f]{32,})$`)
	realm    = regexp.MustCompile(`(?i)^Bearer\s.*\brealm="([^"]+)"`)
	// passedHeaders are all that a read needs.
	passedHeaders = []string{"Accept", "Accept-Encoding", "Authorization", "Range", "User-Agent"}
)

func (r *relay) ServeHTTP(w http.ResponseWriter, in *http.Request) {
	target := &url.URL{Scheme: in.Header.Get(schemeHeader), Host: in.Host, Path: in.URL.Path, RawQuery: in.URL.RawQuery}
	switch {
	case in.Method == http.MethodConnect && r.proxy.isAt(in.Host):
		r.tunnel(w, in)
	case in.Method == http.MethodPost && r.referred(target):
		// This answer makes a client ask for its token with GET.
		w.WriteHeader(http.StatusMethodNotAllowed)
	case (in.Method == http.MethodGet || in.Method == http.MethodHead) && (r.isRead(target) || r.referred(target)):
		r.forward(w, in, target)
	default:
		fail(w, http.StatusForbidden, fmt.Errorf("%s %s%s is not a registry read, and the node may ask nothing else of loopback", in.Method, in.Host, target.EscapedPath()))
	}
}

// isRead reports whether u is a manifest or a blob.
func (r *relay) isRead(u *url.URL) bool {
	query, err := url.ParseQuery(u.RawQuery)
	query.Del("ns") // It tells a mirror which registry is meant.
	if err != nil || len(query) > 0 || u.Path != path.Clean(u.Path) {
		return false
	}
	return slices.ContainsFunc(append([]string{"/v2"}, r.prefixes[u.Host]...), func(prefix string) bool {
		rest, ok := strings.CutPrefix(u.Path, prefix)
		return ok && readPath.MatchString(rest)
	})
}

func (r *relay) referred(u *url.URL) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Contains(r.referrals, u.Host+u.Path)
}

// noteReferrals lets the node follow where a registry sends it. Other servers
// answer with redirects too, so an answer counts only with a registry's mark.
func (r *relay) noteReferrals(from *url.URL, h http.Header) {
	var targets []string
	if location := h.Get("Location"); location != "" && h.Get("Docker-Distribution-Api-Version") != "" {
		targets = append(targets, location)
	}
	for _, challenge := range h.Values("Www-Authenticate") {
		if m := realm.FindStringSubmatch(challenge); m != nil {
			targets = append(targets, m[1])
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, target := range targets {
		if u, err := from.Parse(target); err == nil {
			r.referrals = append(r.referrals[max(0, len(r.referrals)+1-maxReferrals):], u.Host+u.Path)
		}
	}
}

func (r *relay) forward(w http.ResponseWriter, in *http.Request, target *url.URL) {
	out := (&http.Request{Method: in.Method, URL: target, Header: http.Header{}}).WithContext(in.Context())
	for _, name := range passedHeaders {
		if values := in.Header.Values(name); values != nil {
			out.Header[name] = values
		}
	}
	resp, err := r.send(out)
	if err != nil {
		fail(w, http.StatusBadGateway, err)
		return
	}
	defer resp.Body.Close()
	if r.isRead(target) {
		r.noteReferrals(target, resp.Header)
	}
	maps.Copy(w.Header(), resp.Header)
	w.Header().Del(errorHeader)
	w.WriteHeader(resp.StatusCode)
	if _, err := io.Copy(w, resp.Body); err != nil {
		panic(http.ErrAbortHandler) // The client must not take a part for the whole.
	}
}

func (r *relay) send(out *http.Request) (*http.Response, error) {
	if transport := r.verified[out.URL.Host]; transport != nil {
		return transport.RoundTrip(out)
	}
	resp, err := r.unverified.RoundTrip(out)
	_, noTLS := errors.AsType[tls.RecordHeaderError](err)
	if out.URL.Scheme == "https" && (noTLS || (out.URL.Port() == "" && errors.Is(err, unix.ECONNREFUSED))) {
		out = out.Clone(out.Context())
		out.URL.Scheme = "http"
		return r.unverified.RoundTrip(out)
	}
	return resp, err
}

// tunnel joins the node to the user's proxy.
func (r *relay) tunnel(w http.ResponseWriter, in *http.Request) {
	proxy, err := dialLoopback(in.Context(), "tcp", in.Host)
	if err != nil {
		fail(w, http.StatusBadGateway, err)
		return
	}
	defer proxy.Close()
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

func fail(w http.ResponseWriter, status int, err error) {
	w.Header().Set(errorHeader, err.Error())
	w.WriteHeader(status)
}

// dialLoopback connects to the host's loopback, and to nothing else whatever
// the name resolves to.
func dialLoopback(ctx context.Context, network, address string) (net.Conn, error) {
	dialer := net.Dialer{Timeout: dialTimeout, Control: func(_, resolved string, _ syscall.RawConn) error {
		if to, err := netip.ParseAddrPort(resolved); err != nil || !to.Addr().IsLoopback() {
			return errors.New("the relay reaches only loopback")
		}
		return nil
	}}
	host, port, _ := net.SplitHostPort(address)
	if !isLocalName(host) {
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
