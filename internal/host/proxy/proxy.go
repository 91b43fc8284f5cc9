// Package proxy is an HTTP and SOCKS5 proxy on one port. It runs as a program of package
// connect, so every name that it looks up and every connection that it makes is the cluster's.
package proxy

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"time"

	"kelp/internal/sys/duplex"
)

// Entry is the first argument of a process that must call Serve.
const Entry = "internal-proxy"

const (
	// requestTime bounds the wait for a client's request, and dialTime the wait for its server.
	requestTime, dialTime = 30 * time.Second, 30 * time.Second
	maxHeaderBytes        = 64 << 10
)

// Serve answers the TCP clients of the listeners until ctx ends.
func Serve(ctx context.Context, listeners []net.Listener) error {
	web := &handedOver{Listener: listeners[0], conns: make(chan net.Conn), closed: ctx.Done()}
	server := &http.Server{Handler: newHandler(), ReadHeaderTimeout: requestTime, MaxHeaderBytes: maxHeaderBytes, ErrorLog: log.New(io.Discard, "", 0)}
	defer context.AfterFunc(ctx, func() { server.Close() })()
	for _, l := range listeners {
		defer l.Close()
		go duplex.Accept(l, web.sort)
	}
	if err := server.Serve(web); ctx.Err() == nil {
		return err
	}
	return context.Cause(ctx)
}

// handedOver is a listener for the clients that speak HTTP.
type handedOver struct {
	net.Listener
	conns  chan net.Conn
	closed <-chan struct{}
}

func (h *handedOver) Accept() (net.Conn, error) {
	select {
	case conn := <-h.conns:
		return conn, nil
	case <-h.closed:
		return nil, net.ErrClosed
	}
}

// sort tells the protocols apart by a client's first byte.
func (h *handedOver) sort(client *net.TCPConn) {
	_ = client.SetReadDeadline(time.Now().Add(requestTime))
	conn := peeked{client, bufio.NewReader(client)}
	if first, err := conn.buffer.Peek(1); err != nil {
		client.Close()
	} else if first[0] == socksVersion {
		serveSOCKS(conn)
	} else {
		select {
		case h.conns <- conn:
		case <-h.closed:
			client.Close()
		}
	}
}

// peeked is a client of which some bytes have been read into a buffer.
type peeked struct {
	net.Conn
	buffer *bufio.Reader
}

func (p peeked) Read(b []byte) (int, error) { return p.buffer.Read(b) }

// tunnel tells a client that its server is there, passes on what the buffers hold of it, and joins the two.
func tunnel(client peeked, server net.Conn, success []byte, buffers ...*bufio.Reader) {
	_ = client.SetDeadline(time.Time{})
	// A write that fails leaves a connection on which the next one does too.
	_, _ = client.Write(success)
	for _, b := range append(buffers, client.buffer) {
		_, _ = io.CopyN(server, b, int64(b.Buffered()))
	}
	duplex.Join(client.Conn.(*net.TCPConn), server.(*net.TCPConn))
}

var dialer = net.Dialer{Timeout: dialTime}

func newHandler() http.Handler {
	fail := func(w http.ResponseWriter, _ *http.Request, err error) {
		http.Error(w, "kelp proxy: "+err.Error(), http.StatusBadGateway)
	}
	forward := &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			// A reverse proxy drops these, and a client's own proxy has no reason to.
			r.Out.URL.RawQuery = r.In.URL.RawQuery
			for _, name := range []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"} {
				r.Out.Header[name] = r.In.Header[name]
			}
		},
		Transport:     &http.Transport{DialContext: dialer.DialContext, DisableCompression: true, IdleConnTimeout: requestTime},
		FlushInterval: -1, ErrorHandler: fail, ErrorLog: log.New(io.Discard, "", 0),
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.Method == http.MethodConnect:
			// The request's context would end if the client closed its half early.
			server, err := dialer.Dial("tcp", r.Host)
			if err != nil {
				fail(w, r, err)
			} else if client, buffer, err := http.NewResponseController(w).Hijack(); err != nil {
				fail(w, r, errors.Join(err, server.Close()))
			} else {
				tunnel(client.(peeked), server, fmt.Appendf(nil, "%s 200 Connection established\r\n\r\n", r.Proto), buffer.Reader)
			}
		case r.URL.Scheme == "http":
			forward.ServeHTTP(w, r)
		default:
			// This is all that a web page can make a browser send here.
			http.Error(w, "This is kelp proxy. Give its address to your program as an HTTP or SOCKS5 proxy.", http.StatusBadRequest)
		}
	})
}
