package join

import (
	"crypto/tls"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/pki"
	"kelp/internal/contract/plan"
	"kelp/internal/sys/version"
)

// authority is the keys of a cluster.
type authority struct {
	ca     []byte
	server tls.Certificate
}

func newAuthority(t testing.TB) authority {
	t.Helper()
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	data, err := os.OpenRoot(t.TempDir())
	must(err)
	defer data.Close()
	addresses, err := addrs.Choose(addrs.Plan{}, nil)
	must(err)
	credentials, err := pki.Ensure(data, &plan.Node{Cluster: "kelp", Name: "kelp", Addresses: addresses}, time.Now())
	must(err)
	file := data.Name() + strings.TrimPrefix(nodefs.APIServer.File(), nodefs.Var)
	server, err := tls.LoadX509KeyPair(file, file)
	must(err)
	block, _ := pem.Decode(credentials.CA)
	return authority{block.Bytes, server}
}

// serve starts an API server of this version that knows one token.
func (a authority) serve(t *testing.T, kubernetes, bearer string) netip.AddrPort {
	s := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer "+bearer {
			w.WriteHeader(http.StatusUnauthorized)
		}
		_, _ = fmt.Fprintf(w, `{"gitVersion": %q}`, kubernetes)
	}))
	s.TLS, s.Config.ErrorLog = &tls.Config{Certificates: []tls.Certificate{a.server}}, log.New(io.Discard, "", 0)
	s.StartTLS()
	t.Cleanup(s.Close)
	return s.Listener.Addr().(*net.TCPAddr).AddrPort()
}

func TestEachFaultOfAJoinHasItsMessage(t *testing.T) {
	defer func(built string) { version.Kubernetes = built }(version.Kubernetes)
	version.Kubernetes = "v1.37.3"
	const bearer = "abcdef.0123456789abcdef"
	own := newAuthority(t)
	good, stranger := own.serve(t, "v1.37.0", bearer), newAuthority(t).serve(t, "v1.37.0", bearer)
	closed := netip.MustParseAddrPort("127.0.0.1:0")
	at := func(servers ...netip.AddrPort) func(*Token) { return func(t *Token) { t.Servers = servers } }

	for _, c := range []struct {
		name   string
		change func(*Token)
		want   string
	}{
		{"good", at(good), ""},
		{"the last server answers", at(closed, stranger, good), ""},
		{"a newer cluster", at(own.serve(t, "v1.40.1", bearer)), ""},
		{"wrong", func(t *Token) { t.Bearer = "abcdef.aaaaaaaaaaaaaaaa" }, "it is wrong, or was revoked"},
		{"expired", func(t *Token) { t.Expires = time.Now().Add(-time.Second) }, "the token expired at"},
		{"unreachable", at(closed), "cannot reach the cluster (127.0.0.1:0: connection refused)"},
		{"another cluster", at(stranger), "belongs to another cluster"},
		{"an older cluster", at(own.serve(t, "v1.36.9", bearer)), "version mismatch: the cluster runs Kubernetes v1.36.9, and this kelp has v1.37.3"},
		{"a far newer cluster", at(own.serve(t, "v1.41.0", bearer)), "use a kelp with v1.38 to v1.41"},
		{"a control plane behind", func(k *Token) { at(own.serve(t, "v1.38.0", bearer))(k); k.ControlPlane = true }, "use a kelp with v1.38"},
	} {
		token := Token{Servers: []netip.AddrPort{good}, CA: own.ca, Bearer: bearer, Expires: time.Now().Add(time.Hour)}
		c.change(&token)
		if _, err := Present(t.Context(), token); (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: %v, want %q", c.name, err, c.want)
		}
	}
}
