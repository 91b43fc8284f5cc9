package images

import (
	"net/url"
	"path"
	"strings"
	"testing"

	"kelp/internal/contract/registries"
)

func FuzzIsRead(f *testing.F) {
	f.Add("/v2/team/app/manifests/v1", "ns=docker.io")
	f.Add("/v2/a/../b/blobs/sha256:"+strings.Repeat("0", 64), "a;b")
	r, err := new(Relay).newHandler(&registries.Settings{})
	check(f, err)
	f.Fuzz(func(t *testing.T, p, query string) {
		if u := (&url.URL{Path: p, RawQuery: query}); r.isRead(u) {
			kind := path.Base(path.Dir(p))
			if !strings.HasPrefix(p, "/v2/") || u.EscapedPath() != p || strings.Contains(p, "/.") || (kind != "manifests" && kind != "blobs") {
				t.Errorf("%q passes as a read", u)
			}
		}
	})
}
