package images

import (
	"io"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"sync"

	"kelp/internal/contract/registries"
)

const (
	maxReferrals = 256
	maxTokenForm = 64 << 10
)

// referrals are the latest places to which registries have sent the node.
type referrals struct {
	mu     sync.Mutex
	places []string
}

func (r *referrals) add(from *url.URL, target string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if u, err := from.Parse(target); err == nil {
		r.places = append(r.places[max(0, len(r.places)+1-maxReferrals):], u.Host+u.Path)
	}
}

func (r *referrals) has(u *url.URL) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Contains(r.places, u.Host+u.Path)
}

var realm = regexp.MustCompile(`(?i)^Bearer\s.*\brealm="([^"]+)"`)

// noteReferrals lets the node follow where the answer to a read sends it. Other
// servers answer with redirects too, so only a registry's count.
func (h *handler) noteReferrals(in *http.Request, from *url.URL, answer http.Header) {
	if location := answer.Get("Location"); location != "" && (answer.Get("Docker-Distribution-Api-Version") != "" || h.isRegistry(in, from)) {
		h.redirects.add(from, location)
	}
	for _, challenge := range answer.Values("Www-Authenticate") {
		if m := realm.FindStringSubmatch(challenge); m != nil {
			h.tokenServices.add(from, m[1])
		}
	}
}

// isRegistry makes the check of the OCI distribution specification, on the server of read.
func (h *handler) isRegistry(in *http.Request, read *url.URL) bool {
	above, _, _ := strings.Cut(read.Path, "/v2/")
	base := &url.URL{Scheme: read.Scheme, Host: read.Host, Path: above + "/v2/"}
	check := newRequest(in, http.MethodGet, base)
	check.Header.Del("Range")
	resp, err := h.send(check, in.Header.Get(registries.RegistryHeader))
	if err != nil {
		return false
	}
	resp.Body.Close()
	return (resp.StatusCode == http.StatusOK || resp.StatusCode == http.StatusUnauthorized) && !strings.HasPrefix(resp.Header.Get("Content-Type"), "text/html")
}

// exchangeToken trades an identity token for an access token, which only a POST can do.
func (h *handler) exchangeToken(w http.ResponseWriter, in *http.Request, service *url.URL) {
	in.Body = http.MaxBytesReader(w, in.Body, maxTokenForm)
	if in.PostFormValue("grant_type") != "refresh_token" {
		// This answer makes a client that has a password ask with GET.
		w.WriteHeader(http.StatusMethodNotAllowed)
		return
	}
	form := url.Values{}
	for _, field := range []string{"grant_type", "refresh_token", "service", "scope", "client_id", "access_type"} {
		form[field] = in.PostForm[field]
	}
	out, body := newRequest(in, http.MethodPost, service), form.Encode()
	out.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	out.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(strings.NewReader(body)), nil }
	out.Body, out.ContentLength = io.NopCloser(strings.NewReader(body)), int64(len(body))
	h.forward(w, in, out)
}
