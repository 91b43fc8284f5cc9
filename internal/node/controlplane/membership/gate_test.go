package membership

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/server"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes/fake"
	typedcore "k8s.io/client-go/kubernetes/typed/core/v1"

	"kelp/internal/contract/member"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/pki"
	"kelp/test/testns"
)

// passed is the status with which the handlers behind the gate answer.
const passed = http.StatusTeapot

// gated is a server with the gate, in a cluster of first, second, worker and other.
type gated struct {
	*testing.T
	handler http.Handler
	nodes   typedcore.NodeInterface
	factory informers.SharedInformerFactory
}

func newGated(t *testing.T) *gated {
	api := fake.NewSimpleClientset(nodeOf(first), nodeOf(second), nodeOf(worker), nodeOf(other))
	g := &gated{T: t, nodes: api.CoreV1().Nodes(), factory: informers.NewSharedInformerFactory(api, 0)}
	config := &server.Config{BuildHandlerChainFunc: func(api http.Handler, _ *server.Config) http.Handler { return api }}
	check(t, Gate(config, g.factory.Core().V1().Nodes().Informer(), firstPlan(), api))
	g.handler = config.BuildHandlerChainFunc(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Query().Has("watch") {
			<-r.Context().Done()
		}
		w.WriteHeader(passed)
	}), config)
	return g
}

// start lets the gate see the Nodes. It needs a synctest bubble.
func (g *gated) start() *gated {
	g.factory.Start(g.Context().Done())
	g.Cleanup(g.factory.Shutdown)
	settle()
	return g
}

func settle() {
	time.Sleep(time.Second)
	synctest.Wait()
}

// certificate has the key of holder, and depends on the membership of name, if any.
func certificate(name string, holder member.Member) *x509.Certificate {
	cert := &x509.Certificate{PublicKey: pki.MemberKey(holder.MeshKey).Public()}
	if name != "" {
		cert.Subject.OrganizationalUnit = []string{"kelp:member:" + name}
	}
	return cert
}

func (g *gated) request(ctx context.Context, method, path string, chain ...*x509.Certificate) *httptest.ResponseRecorder {
	r, w := httptest.NewRequestWithContext(ctx, method, path, nil), httptest.NewRecorder()
	r.TLS = &tls.ConnectionState{PeerCertificates: chain}
	g.handler.ServeHTTP(w, r)
	return w
}

// post asks as kelp join does, with a certificate that shows only the key.
func (g *gated) post(m member.Member, path string, answer any) {
	g.Helper()
	w := g.request(g.Context(), http.MethodPost, path, certificate("", m))
	if err := json.Unmarshal(w.Body.Bytes(), answer); err != nil || w.Code != http.StatusOK {
		g.Fatalf("%s: %d %s", path, w.Code, w.Body)
	}
}

func (g *gated) update(m member.Member, change func(*corev1.Node)) {
	node := nodeOf(m)
	change(node)
	_, err := g.nodes.Update(g.Context(), node, metav1.UpdateOptions{})
	check(g.T, err)
	settle()
}

func TestWhomTheGateLetsIn(t *testing.T) {
	type chain = []*x509.Certificate
	stranger := newMember("stranger", 9, netip.AddrPort{})
	const get, post, pods = http.MethodGet, http.MethodPost, "/api/v1/pods"
	const refused, starting = http.StatusUnauthorized, http.StatusServiceUnavailable
	for _, c := range []struct {
		name, method, path string
		chain              chain
		// early is the status before the server has listed the Nodes.
		early, want int
	}{
		{"no certificate, for upstream to judge", get, pods, nil, passed, passed},
		{"one that is no member's, such as the admin's", get, pods, chain{certificate("", stranger)}, passed, passed},
		{"a member", get, pods, chain{certificate("worker", worker)}, starting, passed},
		{"one that never joined", get, pods, chain{certificate("stranger", stranger)}, starting, refused},
		{"a member's name with a strange key", get, pods, chain{certificate("worker", stranger)}, starting, refused},
		{"a member's name with another member's key", get, pods, chain{certificate("other", worker)}, starting, refused},
		{"a member's key with a strange name", get, pods, chain{certificate("stranger", worker)}, starting, refused},
		{"a member's certificate behind one's own", get, pods, chain{certificate("worker", stranger), certificate("worker", worker)}, starting, refused},

		{"a member that leaves", post, member.PathLeave, chain{certificate("", worker)}, starting, http.StatusOK},
		{"a member that leaves by GET", get, member.PathLeave, chain{certificate("", worker)}, starting, http.StatusBadRequest},
		{"a member that would make another leave", post, member.PathLeave, chain{certificate("other", worker)}, starting, refused},
		{"a member on a path of a later kelp", post, member.PathPrefix + "later", chain{certificate("", worker)}, starting, http.StatusBadRequest},
		{"a stranger that leaves", post, member.PathLeave, chain{certificate("", stranger)}, starting, refused},
		{"a stranger that wants a welcome", post, member.PathWelcome, chain{certificate("", stranger)}, starting, refused},
		{"a stranger that wants keys", post, member.PathCredentials, chain{certificate("", stranger), certificate("", second)}, starting, refused},
		{"no certificate, on the gate's own path", post, member.PathCredentials, nil, passed, passed},
	} {
		t.Run(c.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				g := newGated(t)
				if w := g.request(t.Context(), c.method, c.path, c.chain...); w.Code != c.early {
					t.Errorf("at the start: %d %s, want %d", w.Code, w.Body, c.early)
				}
				if w := g.start().request(t.Context(), c.method, c.path, c.chain...); w.Code != c.want {
					t.Errorf("got %d %s, want %d", w.Code, w.Body, c.want)
				}
				want := 4
				if c.want == http.StatusOK {
					want--
				}
				if nodes, err := g.nodes.List(t.Context(), metav1.ListOptions{}); err != nil || len(nodes.Items) != want {
					t.Errorf("%d Nodes are left, want %d; %v", len(nodes.Items), want, err)
				}
			})
		})
	}
}

func TestWhatEndsAMembershipAndItsWatches(t *testing.T) {
	update := func(change func(*corev1.Node)) func(*gated) { return func(g *gated) { g.update(worker, change) } }
	remove := func(name string) func(*gated) {
		return func(g *gated) { check(g.T, g.nodes.Delete(g.Context(), name, metav1.DeleteOptions{})) }
	}
	successor := newMember("worker", 5, netip.AddrPort{})
	for _, c := range []struct {
		name   string
		change func(*gated)
		ends   bool
	}{
		{"its Node is deleted", remove("worker"), true},
		{"it leaves", func(g *gated) { g.post(worker, member.PathLeave, new(any)) }, true},
		{"a finalizer holds up the deletion", update(func(n *corev1.Node) { n.DeletionTimestamp = new(metav1.Now()) }), true},
		{"another key takes its name", update(func(n *corev1.Node) { n.Annotations = successor.Annotations() }), true},
		{"its identity is removed", update(func(n *corev1.Node) { delete(n.Annotations, member.IdentityAnnotation) }), true},
		{"its index is removed", update(func(n *corev1.Node) { delete(n.Annotations, member.IndexAnnotation) }), true},
		{"its host moves", update(func(n *corev1.Node) { n.Annotations[member.EndpointAnnotation] = "192.0.2.9:1" }), false},
		{"it is cordoned", update(func(n *corev1.Node) { n.Spec.Unschedulable = true }), false},
		{"another Node is deleted", remove("other"), false},
		{"another leaves", func(g *gated) { g.post(other, member.PathLeave, new(any)) }, false},
	} {
		t.Run(c.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				g, cert := newGated(t).start(), certificate("worker", worker)
				watch := make(chan int, 1)
				go func() { watch <- g.request(t.Context(), http.MethodGet, "/api/v1/pods?watch", cert).Code }()
				// An update that changes nothing must not cut the watch loose from the membership.
				settle()
				g.update(worker, func(n *corev1.Node) { n.Labels["seen"] = "true" })
				if len(watch) > 0 {
					t.Fatalf("the watch ended at once, with %d", <-watch)
				}
				c.change(g)
				settle()
				status := g.request(t.Context(), http.MethodGet, "/api/v1/pods", cert).Code
				if ended := len(watch) > 0; ended != c.ends || (status == http.StatusUnauthorized) != c.ends {
					t.Errorf("the watch has ended: %v, and a new request gets %d", ended, status)
				}
			})
		})
	}
}

func TestWhatTheGateTellsAMember(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		testns.EmptyRoot(t)
		check(t, os.Mkdir(nodefs.Var, 0o700))
		data, err := os.OpenRoot(nodefs.Var)
		check(t, err)
		defer data.Close()
		_, err = pki.Ensure(data, firstPlan(), time.Now())
		check(t, err)
		g := newGated(t).start()

		for m, wantKeys := range map[member.Member]bool{worker: false, second: true} {
			var files pki.Files
			g.post(m, member.PathCredentials, &files)
			hasKeys := slices.ContainsFunc(slices.Collect(maps.Values(files)), func(text []byte) bool { return strings.Contains(string(text), "PRIVATE KEY") })
			if hasKeys != wantKeys || (files[nodefs.EncryptionKey] != nil) != wantKeys || files[nodefs.CACert] == nil {
				t.Errorf("%s gets %q", m.Name, slices.Sorted(maps.Keys(files)))
			}
		}

		moved, stale := first, first
		moved.Endpoint = netip.AddrPortFrom(netip.MustParseAddr("192.0.2.9"), somewhere.Port())
		stale.MeshKey = member.Key{99}
		g.update(other, func(n *corev1.Node) { n.DeletionTimestamp = new(metav1.Now()) })
		for _, c := range []struct {
			name         string
			stored, want member.Member
		}{
			{"as it started", first, first},
			{"after its host has moved", moved, moved},
			{"while its Node is that of its last start", stale, first},
		} {
			g.update(c.stored, func(*corev1.Node) {})
			var w member.Welcome
			g.post(worker, member.PathWelcome, &w)
			slices.SortFunc(w.Members, func(a, b member.Member) int { return a.Index - b.Index })
			if w.Self != worker || w.Addresses != addresses || len(w.CA) == 0 || !slices.Equal(w.Members, []member.Member{c.want, worker, second}) {
				t.Errorf("the first node, %s: %+v among %+v", c.name, w.Self, w.Members)
			}
		}
	})
}
