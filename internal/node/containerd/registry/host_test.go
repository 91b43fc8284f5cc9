package registry

import (
	"encoding/pem"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"kelp/internal/contract/config"
	"kelp/internal/contract/registries"
)

// closedPort is what the relay of these tests takes for a port of the host. Nothing dials it.
var closedPort = netip.MustParseAddrPort("192.0.2.1:5000")

func TestOnlyTheHostsClosedPortsTakeTheRelay(t *testing.T) {
	c := start(t, t.TempDir(), config.Images{})
	for address, want := range map[string]way{
		closedPort.String(): toHostAddress, "192.0.2.1:5001": overNetwork, "192.0.2.2:5000": overNetwork, "127.0.0.2:80": toLoopback, "localhost:80": toLoopback,
	} {
		if got := c.wayTo(t.Context(), address); got != want {
			t.Errorf("%s: got the way %d, want %d", address, got, want)
		}
	}
}

func TestCertificatesAreCheckedAtTheHostsAddresses(t *testing.T) {
	secure := httptest.NewTLSServer(echo)
	withTLS, plain, ca := serve(t, secure), serve(t, httptest.NewServer(echo)), filepath.Join(t.TempDir(), "ca.pem")
	check(t, os.WriteFile(ca, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: secure.Certificate().Raw}), 0o600))
	for _, c := range []struct{ host, ca, path, want string }{
		{withTLS, ca, manifest, "200 " + manifest},
		{withTLS, ca, "/admin", "not a registry read"},
		{withTLS, "", manifest, "unknown authority"},
		{plain, "", manifest, "tls:"},
	} {
		cfg := config.Images{Registries: map[string]config.Registry{c.host: {CA: c.ca}}}
		e := start(t, t.TempDir(), cfg).Endpoints(c.host+"/app", registries.Login{})[0]
		// The server is on loopback, and stands for one at another of the host's addresses.
		e.HTTP.Transport.(*router).ways[c.host] = toHostAddress
		if got := ask(e, "GET", c.path); !strings.Contains(got, c.want) {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}
