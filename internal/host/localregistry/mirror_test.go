package localregistry

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/opencontainers/go-digest"
)

// mirrorOf returns a mirror into r, which counts its requests and lets edit change each answer.
func (r *registry) mirrorOf(other *registry, requests *int, edit func(path string, w *httptest.ResponseRecorder)) *Mirror {
	return &Mirror{Images: r.Images, Ask: func(_ context.Context, method, path string) (*http.Response, error) {
		*requests++
		w := httptest.NewRecorder()
		if other.ServeHTTP(w, httptest.NewRequest(method, "http://localhost:5001/v2"+path, nil)); w.Code != http.StatusOK {
			return nil, errors.New(w.Body.String())
		} else if edit != nil {
			edit(path, w)
		}
		return w.Result(), nil
	}}
}

func TestCopiesAgreeOnTheLastChange(t *testing.T) {
	a, b, requests := newRegistry(t, t.TempDir()), newRegistry(t, t.TempDir()), 0
	mirrors := []*Mirror{a.mirrorOf(b, &requests, nil), b.mirrorOf(a, &requests, nil)}
	agree := func(tag, config string) {
		t.Helper()
		for _, m := range append(mirrors, mirrors...) {
			if err := m.CatchUp(t.Context()); err != nil {
				t.Fatal(err)
			}
		}
		for _, r := range []*registry{a, b} {
			if config == "" {
				r.ask(404, "GET", "/v2/app/manifests/"+tag, "")
			} else if got := r.ask(200, "GET", "/v2/app/manifests/"+tag, "").Body.String(); got != manifestOf(config) {
				t.Errorf("%s is %s, want that of %s", tag, got, config)
			} else {
				r.ask(200, "GET", "/v2/app/manifests/"+digest.FromString(got).String(), "")
				r.ask(200, "GET", "/v2/app/blobs/"+digest.FromString(config).String(), "")
			}
		}
	}
	a.push("app:1", "first")
	agree("1", "first")
	a.push("app:1", "second")
	b.push("app:1", "third")
	agree("1", "third")
	a.ask(202, "DELETE", "/v2/app/manifests/1", "")
	agree("1", "")

	b.push("app:2", "third")
	if err := a.Images.Prune(t.Context()); err != nil {
		t.Fatal(err)
	}
	agree("2", "third")
	requests = 0
	if agree("2", "third"); requests != 4 {
		t.Errorf("four rounds with no change took %d requests", requests)
	}
}

func TestAMirrorTakesNoDamagedImage(t *testing.T) {
	a, b := newRegistry(t, t.TempDir()), newRegistry(t, t.TempDir())
	a.push("app:1", "first")
	a.push("app:2", "second")
	err := b.mirrorOf(a, new(int), func(path string, w *httptest.ResponseRecorder) {
		if strings.HasSuffix(path, digest.FromString("first").String()) {
			w.Body.Bytes()[0]++
		}
	}).CatchUp(t.Context())
	if err == nil {
		t.Error("the damage was not reported")
	}
	b.ask(404, "GET", "/v2/app/manifests/1", "")
	b.ask(200, "GET", "/v2/app/manifests/2", "")
}
