//go:build e2e

package e2e

import (
	"io"
	"net/http"
	"sync"
	"testing"

	"kelp/test/testhost"
)

// serveHTTP serves on a host until the test ends.
func serveHTTP(t *testing.T, h *testhost.Host, address string, handler http.Handler) {
	t.Helper()
	l, err := h.Listen("tcp", address)
	check(t, err)
	server := &http.Server{Handler: handler}
	t.Cleanup(func() { server.Close() })
	go func() { _ = server.Serve(l) }() // ends with Close
}

// tunnelProxy is an HTTPS proxy that leads only to the registry, whatever it
// is asked for, and remembers what that was.
type tunnelProxy struct{ asked sync.Map }

func (p *tunnelProxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.Method != http.MethodConnect {
		http.Error(w, "CONNECT only", http.StatusMethodNotAllowed)
		return
	}
	p.asked.Store(r.Host, true)
	far, err := reg.Host.Dial(r.Context(), "tcp", "127.0.0.1:443")
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadGateway)
		return
	}
	defer far.Close()
	near, _, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return
	}
	defer near.Close()
	_, _ = io.WriteString(near, "HTTP/1.1 200 OK\r\n\r\n")
	go func() { _, _ = io.Copy(near, far) }()
	_, _ = io.Copy(far, near)
}
