// Package failover gives a worker the API at the address where a control-plane
// node has its own. It relays TCP to one control-plane node, and moves to
// another when that one fails, so the cluster needs no load balancer.
package failover

import (
	"context"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"k8s.io/klog/v2"
)

const (
	dialTime   = 5 * time.Second
	checkEvery = 2 * time.Second
	checkTime  = 3 * time.Second
)

// Relay leads to one of the servers.
type Relay struct {
	// Check fails unless the server is ready.
	Check func(context.Context, netip.AddrPort) error

	mu      sync.Mutex
	servers []netip.AddrPort
	current route
}

// A route is the server in use. Its connections end with its context.
type route struct {
	server netip.AddrPort
	ctx    context.Context
	end    context.CancelFunc
}

// SetServers replaces the servers, in the order of preference. The one in use
// stays so, if it is among them. An empty list changes nothing.
func (r *Relay) SetServers(servers []netip.AddrPort) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(servers) == 0 {
		return
	}
	if r.servers = servers; !slices.Contains(servers, r.current.server) {
		r.use(servers[0])
	}
}

func (r *Relay) use(server netip.AddrPort) {
	if r.current.end != nil {
		r.current.end()
	}
	r.current.server = server
	r.current.ctx, r.current.end = context.WithCancel(context.Background())
	klog.InfoS("Using an API server", "address", server)
}

// move changes servers, unless SetServers has dropped either since they were checked.
func (r *Relay) move(from, to netip.AddrPort) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.current.server == from && slices.Contains(r.servers, to) {
		r.use(to)
	}
}

// Serve relays until ctx ends. SetServers must have been called.
func (r *Relay) Serve(ctx context.Context, listener net.Listener) error {
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	go r.watch(ctx)
	for {
		conn, err := listener.Accept()
		if ctx.Err() != nil {
			return nil
		} else if err != nil {
			return err
		}
		r.mu.Lock()
		go r.current.relay(conn)
		r.mu.Unlock()
	}
}

func (r route) relay(client net.Conn) {
	defer client.Close()
	server, err := (&net.Dialer{Timeout: dialTime}).DialContext(r.ctx, "tcp", r.server.String())
	if err != nil {
		return
	}
	defer server.Close()
	ctx, end := context.WithCancel(r.ctx)
	defer end()
	pass := func(to, from net.Conn) {
		defer end()
		// Splicing would hold a pipe for each idle watch, and a user has few.
		_, _ = io.Copy(struct{ io.Writer }{to}, struct{ io.Reader }{from})
	}
	go pass(server, client)
	go pass(client, server)
	<-ctx.Done()
}

// watch leaves a server that is not ready for one that is. Its connections are
// closed, since those to a dead host would hang for a minute.
func (r *Relay) watch(ctx context.Context) {
	ready := func(server netip.AddrPort) bool {
		ctx, cancel := context.WithTimeout(ctx, checkTime)
		defer cancel()
		return r.Check(ctx, server) == nil
	}
	for {
		r.mu.Lock()
		servers, current := r.servers, r.current.server
		r.mu.Unlock()
		if len(servers) > 1 && !ready(current) {
			if i := slices.IndexFunc(servers, func(s netip.AddrPort) bool { return s != current && ready(s) }); i >= 0 {
				r.move(current, servers[i])
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(checkEvery):
		}
	}
}
