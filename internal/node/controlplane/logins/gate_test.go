package logins

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"kelp/internal/contract/login"
	"kelp/test/testca"
)

// rig is a server whose cache learns only what the test tells it.
type rig struct {
	*records
	t     *testing.T
	store *fake.Clientset
}

func newRig(t *testing.T) rig {
	store, dir := fake.NewClientset(), t.TempDir()
	r := rig{t: t, store: store, records: &records{
		api: func() (kubernetes.Interface, error) { return store, nil }, synced: func() bool { return true },
		caFile: filepath.Join(dir, "ca"), marker: filepath.Join(dir, "marker"), byName: map[string]*record{},
	}}
	r.replaceCA()
	return r
}

func (r rig) check(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r rig) replaceCA() {
	issued, err := testca.Issue("a.test")
	r.check(err)
	r.check(os.WriteFile(r.caFile, []byte(issued.CA), 0o600))
}

func (r rig) create(name string, life time.Duration) (token string) {
	ca, err := os.ReadFile(r.caFile)
	r.check(err)
	l, token := login.New(name, nil, time.Now().Add(life), ca)
	role, err := r.store.RbacV1().ClusterRoles().Create(r.t.Context(), &rbacv1.ClusterRole{ObjectMeta: metav1.ObjectMeta{Name: login.Prefix + name, Annotations: l.Annotations()}}, metav1.CreateOptions{})
	r.check(err)
	r.update(role)
	return token
}

func (r rig) serve(token string, handler func(context.Context)) int {
	req, answer := httptest.NewRequest(http.MethodGet, "/", nil), httptest.NewRecorder()
	req.Header.Set("Authorization", "Bearer "+token)
	gate(r.records, netip.MustParseAddr("10.97.0.6"), http.HandlerFunc(func(_ http.ResponseWriter, req *http.Request) { handler(req.Context()) })).ServeHTTP(answer, req)
	return answer.Code
}

func (r rig) want(token string, code int) {
	r.t.Helper()
	if got := r.serve(token, func(context.Context) {}); got != code {
		r.t.Errorf("got %d, want %d", got, code)
	}
}

func TestAStaleCacheAdmitsNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		bob, cy := r.create("bob", time.Hour), r.create("cy", time.Hour)
		r.want(bob, http.StatusOK)
		r.want(bob+"x", http.StatusUnauthorized)
		r.check(r.store.RbacV1().ClusterRoles().Delete(t.Context(), login.Prefix+"bob", metav1.DeleteOptions{}))
		r.want(bob, http.StatusUnauthorized)
		r.store.PrependReactor("get", "*", func(clienttesting.Action) (bool, runtime.Object, error) { return true, nil, errors.New("no leader") })
		r.want(cy, http.StatusServiceUnavailable)
	})
}

func TestSessionsEndWithTheLoginsTimeOrAuthority(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, began := newRig(t), time.Now()
		long, short := r.create("long", time.Hour), r.create("short", 95*time.Second)
		watch := func(ctx context.Context) { <-ctx.Done() }
		if r.serve(short, watch); time.Since(began) != 95*time.Second {
			t.Errorf("the watch ended after %v", time.Since(began))
		}
		r.want(short, http.StatusUnauthorized)
		if marker, err := os.Stat(r.marker); err != nil || !marker.ModTime().Equal(began.Add(time.Hour)) {
			t.Errorf("the marker is %v, %v; want the time of the last login", marker, err)
		}

		r.serve(long, func(ctx context.Context) {
			r.replaceCA()
			r.want(long, http.StatusUnauthorized)
			watch(ctx)
		})
		synctest.Wait()
		if took := time.Since(began); took > 95*time.Second+reviewEvery {
			t.Errorf("the watch ended after %v", took)
		}
		if _, err := os.Stat(r.marker); err == nil {
			t.Error("the port stays open")
		}
		if left, err := r.store.RbacV1().ClusterRoles().List(t.Context(), metav1.ListOptions{}); err != nil || len(left.Items) > 0 {
			t.Errorf("records are left: %v, %v", left, err)
		}
	})
}
