package registry

import (
	"context"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/config"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/registries"
	"kelp/internal/host/images"
)

var cluster = addrs.Plan{IPv4: addrs.Family{
	Pods:     netip.MustParsePrefix("10.1.0.0/16"),
	Services: netip.MustParsePrefix("10.2.0.0/16"),
	Nodes:    netip.MustParsePrefix("10.3.0.0/24"),
}}

// start returns a node's client, with its relay running in dir.
func start(t *testing.T, dir string, cfg config.Images, env ...string) *Client {
	t.Helper()
	gathered, err := images.Gather(t.Context(), cfg, env, images.Gathered{})
	check(t, err)
	sockets, err := os.Open(dir)
	check(t, err)
	relay, err := images.NewRelay(gathered.Settings, func(to netip.AddrPort) bool { return to == closedPort })
	check(t, err)
	done := make(chan error, 1)
	go func() { done <- relay.Serve(t.Context(), sockets) }()
	t.Cleanup(func() { check(t, errors.Join(<-done, sockets.Close())) })
	c, err := NewClient(&gathered.Settings, cluster)
	check(t, err)
	c.socket = fmt.Sprintf("/proc/self/fd/%d/%s", sockets.Fd(), nodefs.RegistrySocketName)
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(time.Millisecond) {
		if conn, err := c.dialRelay(t.Context()); err == nil {
			conn.Close()
			return c
		} else if time.Now().After(deadline) {
			t.Fatal(err)
		}
	}
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// ask returns the status and body of an answer, or the error.
func ask(e Endpoint, method, path string) string {
	req, err := http.NewRequestWithContext(context.Background(), method, e.URL.Scheme+"://"+e.URL.Host+path, nil)
	if err != nil {
		return err.Error()
	}
	resp, err := e.HTTP.Do(req)
	if err != nil {
		return err.Error()
	}
	defer resp.Body.Close()
	body, _ := io.ReadAll(resp.Body)
	return fmt.Sprintf("%d %s", resp.StatusCode, body)
}

var echo = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, r.RequestURI) })

func serve(t *testing.T, s *httptest.Server) (hostPort string) {
	t.Cleanup(s.Close)
	return s.Listener.Addr().String()
}

const manifest = "/v2/team/app/manifests/v1"

func TestRelayReadsFromLoopbackWithOrWithoutTLS(t *testing.T) {
	c := start(t, t.TempDir(), config.Images{})
	plain := serve(t, httptest.NewServer(echo))
	_, port, _ := net.SplitHostPort(plain)
	for _, host := range []string{plain, "localhost:" + port, "registry.localhost:" + port, addrs.HostName + ":" + port, serve(t, httptest.NewTLSServer(echo))} {
		if got := ask(c.Endpoints(host+"/team/app", registries.Login{})[0], "GET", manifest); got != "200 "+manifest {
			t.Errorf("%s: %s", host, got)
		}
	}
}

func TestRelayRefusesAllButReads(t *testing.T) {
	var reached atomic.Int32
	host := serve(t, httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { reached.Add(1) })))
	e := start(t, t.TempDir(), config.Images{}).Endpoints(host+"/app", registries.Login{})[0]
	for _, request := range []string{
		"PUT " + manifest, "DELETE " + manifest, "POST /v2/app/blobs/uploads/", "GET /v2/app/blobs/uploads",
		"GET /", "GET /admin", "GET /v2/_catalog", "GET /v2/keys", "GET /other" + manifest, "GET " + manifest + "?run=1",
		"GET /v2/../admin/manifests/x", "GET /v2/%2e%2e/admin/manifests/x", "GET /v2/app/manifests/..", "CONNECT ",
	} {
		method, path, _ := strings.Cut(request, " ")
		if got := ask(e, method, path); !strings.Contains(got, "is not a registry read") {
			t.Errorf("%s: %s", request, got)
		}
	}
	if n := reached.Load(); n != 0 {
		t.Errorf("%d requests reached the host's server", n)
	}
}

func TestRelayFollowsOnlyWhatARegistryNames(t *testing.T) {
	mux := http.NewServeMux()
	host := serve(t, httptest.NewServer(mux))
	mux.Handle("/", echo)
	// Like a web site, it has a page at any path.
	mux.HandleFunc("/v2/{$}", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "<html>") })
	mux.HandleFunc(manifest, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("WWW-Authenticate", `Bearer realm="http://`+host+`/token",service="s"`)
		w.WriteHeader(http.StatusUnauthorized)
	})
	mux.HandleFunc("/v2/moved/", func(w http.ResponseWriter, r *http.Request) {
		if path.Base(r.URL.Path) == "registry" {
			w.Header().Set("Docker-Distribution-Api-Version", "registry/2.0")
		}
		http.Redirect(w, r, "/"+path.Base(r.URL.Path), http.StatusFound)
	})
	e := start(t, t.TempDir(), config.Images{}).Endpoints(host+"/app", registries.Login{})[0]
	for _, step := range [][3]string{
		{"GET", "/token", "not a registry read"},
		{"GET", manifest, "401"},
		{"POST", "/token", "405"},
		{"GET", "/token?scope=pull", "200 /token?scope=pull"},
		{"GET", "/v2/moved/manifests/registry", "200 /registry"},
		{"GET", "/v2/moved/manifests/website", "not a registry read"},
	} {
		if got := ask(e, step[0], step[1]); !strings.Contains(got, step[2]) {
			t.Errorf("%s %s: got %s, want %s", step[0], step[1], got, step[2])
		}
	}
}

func TestRelayServesARegistryOfTheBareSpecification(t *testing.T) {
	mux := http.NewServeMux()
	host := serve(t, httptest.NewServer(mux))
	mux.Handle("/storage", echo)
	mux.Handle("/v2/moved/", http.RedirectHandler("/storage", http.StatusTemporaryRedirect))
	mux.HandleFunc("/v2/", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("WWW-Authenticate", `Bearer realm="http://`+host+`/token"`)
		w.WriteHeader(http.StatusUnauthorized)
	})
	mux.HandleFunc("POST /token", func(w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) })
	e := start(t, t.TempDir(), config.Images{}).Endpoints(host+"/app", registries.Login{})[0]
	for _, step := range [][3]string{{"GET", "/v2/moved/manifests/v1", "200 /storage"}, {"POST", "/storage", "not a registry read"}, {"GET", manifest, "401"}} {
		if got := ask(e, step[0], step[1]); !strings.Contains(got, step[2]) {
			t.Errorf("%s %s: got %s, want %s", step[0], step[1], got, step[2])
		}
	}
	resp, err := e.HTTP.PostForm("http://"+host+"/token", url.Values{"grant_type": {"refresh_token"}, "refresh_token": {"a&b"}, "other": {"x"}})
	check(t, err)
	defer resp.Body.Close()
	if got, _ := io.ReadAll(resp.Body); string(got) != "grant_type=refresh_token&refresh_token=a%26b" {
		t.Errorf("the token service got %q", got)
	}
}

func TestAMirrorsPathIsTheAPIsRootIfItHasV2(t *testing.T) {
	host := serve(t, httptest.NewServer(echo))
	for given, want := range map[string]string{"": "/v2", "/v2/": "/v2", "/cache": "/cache/v2", "/v2/hub": "/v2/hub", "/api/v2/hub/": "/api/v2/hub", "/v2x": "/v2x/v2"} {
		c := start(t, t.TempDir(), config.Images{Registries: map[string]config.Registry{"docker.io": {Mirrors: []string{"http://" + host + given}}}})
		e, read := c.Endpoints("docker.io/team/app", registries.Login{})[0], "/team/app/manifests/v1"
		if got := ask(e, "GET", e.URL.Path+read); got != "200 "+want+read {
			t.Errorf("%q: got %s, want the root %s", given, got, want)
		}
	}
}

func TestMirrorOnLoopbackIsHeldToItsAuthority(t *testing.T) {
	secure := httptest.NewTLSServer(echo)
	ca := filepath.Join(t.TempDir(), "ca.pem")
	check(t, os.WriteFile(ca, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: secure.Certificate().Raw}), 0o600))
	mirrors := []string{"https://" + serve(t, secure) + "/cache/", "https://" + serve(t, httptest.NewServer(echo))}
	c := start(t, t.TempDir(), config.Images{Registries: map[string]config.Registry{"docker.io": {Mirrors: mirrors, CA: ca}}})
	all := c.Endpoints("docker.io/team/app", registries.Login{Username: "pod", Secret: "secret"})
	if len(all) != 3 || all[2].URL.String() != "https://registry-1.docker.io/v2" || all[2].Login.Username != "pod" || all[0].Login != (registries.Login{}) {
		t.Fatalf("endpoints: %+v", all)
	}
	path := all[0].URL.Path + "/team/app/manifests/v1?ns=docker.io"
	if got := ask(all[0], "GET", path); got != "200 /cache"+manifest+"?ns=docker.io" {
		t.Errorf("the mirror with the right certificate: %s", got)
	}
	if got := ask(all[1], "GET", manifest); !strings.Contains(got, "tls:") {
		t.Errorf("the mirror with no certificate: %s", got)
	}
}

func TestProxyOnLoopbackIsReachedThroughTheRelay(t *testing.T) {
	proxy := serve(t, httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.WriteString(w, r.Header.Get("Proxy-Authorization")+" "+r.RequestURI)
	})))
	cfg := config.Images{Registries: map[string]config.Registry{"registry.test": {PlainHTTP: true}}}
	c := start(t, t.TempDir(), cfg, "http_proxy=ann:pw@"+proxy, "NO_PROXY=near.test")
	if got := ask(c.Endpoints("registry.test/app", registries.Login{})[0], "GET", manifest); got != "200 Basic YW5uOnB3 http://registry.test"+manifest {
		t.Error(got)
	}
	for _, host := range []string{"near.test", "10.2.0.7:5000", "registry.default.svc"} {
		if via, _ := c.proxy(&url.URL{Scheme: "http", Host: host}); via != nil {
			t.Errorf("%s goes through the proxy", host)
		}
	}
}

func TestRelayReplacesAPlantedLink(t *testing.T) {
	dir, victim := t.TempDir(), filepath.Join(t.TempDir(), "victim")
	check(t, os.WriteFile(victim, []byte("kept"), 0o644))
	check(t, os.Symlink(victim, filepath.Join(dir, nodefs.RegistrySocketName)))
	start(t, dir, config.Images{})
	if data, err := os.ReadFile(victim); err != nil || string(data) != "kept" {
		t.Errorf("the link's target: %q, %v", data, err)
	}
}
