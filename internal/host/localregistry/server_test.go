package localregistry

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"kelp/internal/host/imagestore"
)

type registry struct {
	*Server
	t    testing.TB
	tags []string
}

func newRegistry(t testing.TB, dir string) *registry {
	r := &registry{t: t}
	r.Server = &Server{Images: Images{imagestore.Store(dir + "/store"), dir + "/registry"}, OnTag: func(name string) { r.tags = append(r.tags, name) }}
	t.Cleanup(r.Close)
	return r
}

// ask wants a status. headers are names and values in turn.
func (r *registry) ask(status int, method, path, body string, headers ...string) *httptest.ResponseRecorder {
	r.t.Helper()
	req, w := httptest.NewRequest(method, "http://localhost:5001"+path, strings.NewReader(body)), httptest.NewRecorder()
	for pair := range slices.Chunk(headers, 2) {
		if req.Header.Set(pair[0], pair[1]); pair[0] == "Host" {
			req.Host = pair[1]
		}
	}
	if r.ServeHTTP(w, req); w.Code != status {
		r.t.Fatalf("%s %s gave %d, want %d: %s", method, path, w.Code, status, w.Body)
	}
	return w
}

func manifestOf(config string) string {
	data, _ := json.Marshal(ocispec.Manifest{MediaType: ocispec.MediaTypeImageManifest, Config: ocispec.Descriptor{Digest: digest.FromString(config), Size: int64(len(config))}})
	return string(data)
}

func (r *registry) push(name, config string) {
	r.t.Helper()
	repository, tag, _ := strings.Cut(name, ":")
	r.ask(201, "POST", fmt.Sprintf("/v2/%s/blobs/uploads/?digest=%s", repository, digest.FromString(config)), config)
	r.ask(201, "PUT", fmt.Sprintf("/v2/%s/manifests/%s", repository, tag), manifestOf(config))
}

func TestUploads(t *testing.T) {
	r, d := newRegistry(t, t.TempDir()), digest.FromString("abcdef").String()
	begin := func() string { return r.ask(202, "POST", "/v2/a/blobs/b/blobs/uploads/", "").Header().Get("Location") }
	r.ask(400, "PUT", begin()+"?digest="+d, "abc")
	r.ask(400, "PUT", begin(), "abcdef")
	r.ask(404, "HEAD", "/v2/a/blobs/"+d, "")

	upload := begin()
	r.ask(202, "PATCH", upload, "ab", "Content-Range", "0-1")
	r.ask(416, "PATCH", upload, "ef", "Content-Range", "4-5")
	r.ask(202, "PATCH", upload, "cd")
	if got := r.ask(204, "GET", upload, "").Header().Get("Range"); got != "0-3" {
		t.Errorf("the range is %q", got)
	}
	r.ask(201, "PUT", upload+"?digest="+d, "ef")
	r.ask(404, "PATCH", upload, "gh")
	if got := r.ask(206, "GET", "/v2/a/blobs/"+d, "", "Range", "bytes=2-").Body.String(); got != "cdef" {
		t.Errorf("the blob ends with %q", got)
	}
	r.ask(201, "POST", "/v2/other/blobs/uploads/?from=a&mount="+d, "")
	for range maxResting {
		begin()
	}
	r.ask(429, "POST", "/v2/a/blobs/uploads/", "")
}

func TestManifestsAndTags(t *testing.T) {
	r := newRegistry(t, t.TempDir())
	r.ask(400, "PUT", "/v2/app/manifests/1", manifestOf("one"))
	r.ask(400, "PUT", "/v2/app/manifests/1", "{}")
	r.ask(413, "PUT", "/v2/app/manifests/1", strings.Repeat(" ", maxManifest+1))
	for _, push := range [][2]string{{"app:1", "one"}, {"app:1", "one"}, {"app:2", "one"}, {"app:1", "two"}, {"team/b:1", "three"}} {
		r.push(push[0], push[1])
	}
	if want := []string{"app:1", "app:2", "app:1", "team/b:1"}; !slices.Equal(r.tags, want) {
		t.Errorf("the tags that changed are %q", r.tags)
	}
	one := digest.FromString(manifestOf("one")).String()
	r.ask(400, "PUT", "/v2/app/manifests/"+one, manifestOf("two"))
	r.ask(404, "GET", "/v2/team/b/manifests/"+one, "")
	for path, want := range map[string]string{
		"/v2/app/manifests/1": manifestOf("two"), "/v2/app/manifests/" + one: manifestOf("one"),
		"/v2/_catalog": `["app","team/b"]`, "/v2/app/tags/list?n=1": `["1"]`, "/v2/app/tags/list?last=1": `["2"]`,
	} {
		if got := r.ask(200, "GET", path, "").Body.String(); !strings.Contains(got, want) {
			t.Errorf("%s is %s, want %s", path, got, want)
		}
	}

	r.ask(202, "DELETE", "/v2/app/manifests/2", "")
	r.ask(201, "POST", "/v2/app/blobs/uploads/?digest="+digest.FromString("under way").String(), "under way")
	if err := r.Images.Prune(t.Context()); err != nil {
		t.Fatal(err)
	}
	r.ask(404, "GET", "/v2/app/manifests/"+one, "")
	for config, status := range map[string]int{"one": 404, "two": 200, "three": 200, "under way": 200} {
		r.ask(status, "GET", "/v2/app/blobs/"+digest.FromString(config).String(), "")
	}
}

func TestAStoredRegistryOpens(t *testing.T) {
	r := newRegistry(t, t.TempDir())
	if err := errors.Join(os.CopyFS(r.Images.Dir, os.DirFS("testdata/format1")), r.Images.Prune(t.Context())); err != nil {
		t.Fatal(err)
	}
	manifest := r.ask(200, "GET", "/v2/team/app/manifests/1", "").Body.String()
	r.ask(200, "GET", "/v2/team/app/manifests/"+digest.FromString(manifest).String(), "")
	r.ask(200, "GET", "/v2/team/app/blobs/"+digest.FromString("stored").String(), "")
}

func TestWebPagesAreRefused(t *testing.T) {
	r := newRegistry(t, t.TempDir())
	r.ask(200, "GET", "/v2/", "")
	r.ask(403, "GET", "/v2/", "", "Host", "rebound.example:5001")
	r.ask(403, "POST", "/v2/app/blobs/uploads/", "", "Origin", "https://page.example")
}

func FuzzRequests(f *testing.F) {
	f.Add("PUT", "/v2/app/manifests/1", "", manifestOf("one"))
	f.Add("GET", "/v2/app/blobs/sha256:..", "", "")
	f.Add("POST", "/v2/app/blobs/uploads/", "digest=sha256:../../../escaped&mount=x:../../outside", "")
	f.Add("PUT", "/v2/app/manifests/1", "", `{"mediaType": "`+ocispec.MediaTypeImageIndex+`", "manifests": [{"digest": "../..:outside"}]}`)
	dir := f.TempDir()
	if err := os.WriteFile(dir+"/outside", []byte("the user's own"), 0o600); err != nil {
		f.Fatal(err)
	}
	r := newRegistry(f, dir)
	f.Fuzz(func(t *testing.T, method, path, query, body string) {
		req, w := httptest.NewRequest(http.MethodPost, "http://localhost:5001/", strings.NewReader(body)), httptest.NewRecorder()
		req.Method, req.URL = method, &url.URL{Path: path, RawQuery: query}
		if r.ServeHTTP(w, req); w.Code >= 500 || strings.Contains(w.Body.String(), "the user's own") && !strings.Contains(path+body, "the user's own") {
			t.Errorf("the answer is %d: %s", w.Code, w.Body)
		}
		entries, _ := os.ReadDir(dir)
		if slices.ContainsFunc(entries, func(e fs.DirEntry) bool {
			return !slices.Contains([]string{"outside", "store", "registry"}, filepath.Base(e.Name()))
		}) {
			t.Errorf("the folder has %v", entries)
		}
	})
}
