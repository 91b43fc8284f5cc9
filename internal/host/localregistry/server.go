// Package localregistry is a cluster's own registry: the OCI distribution API over
// the host's image store. It has no logins, so its listener must admit only the owner.
package localregistry

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/opencontainers/go-digest"

	"kelp/internal/contract/registries"
	"kelp/internal/host/imagestore"
)

// Server answers a registry's clients.
type Server struct {
	Images Images
	// OnTag is called with REPOSITORY:TAG when a push has given that tag a new
	// image, and before the client learns of its success.
	OnTag func(name string)

	uploads uploads
}

// A refusal is an error with one of the specification's codes.
type refusal struct {
	status  int
	Code    string `json:"code"`
	Message string `json:"message"`
}

func (r *refusal) Error() string { return r.Message }

func refuse(status int, code, format string, args ...any) error {
	return &refusal{status, code, fmt.Sprintf(format, args...)}
}

// route has the specification's grammar for a repository's name.
var route = sync.OnceValue(func() *regexp.Regexp {
	const component = `[a-z0-9]+(?:(?:\.|_|__|-+)[a-z0-9]+)*`
	return regexp.MustCompile(`^/v2/(` + component + `(?:/` + component + `)*?)/(blobs/uploads|blobs|manifests|tags)/([\w.:-]*)$`)
})

const maxRepository = 255

func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Docker-Distribution-Api-Version", "registry/2.0")
	// A pushed file must not run as a page of localhost.
	w.Header().Set("Content-Security-Policy", "sandbox")
	err := s.answer(w, r)
	if err == nil {
		return
	}
	refused, ok := errors.AsType[*refusal](err)
	if !ok {
		refused = &refusal{http.StatusInternalServerError, "UNKNOWN", err.Error()}
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(refused.status)
	_ = json.NewEncoder(w).Encode(map[string][]*refusal{"errors": {refused}}) // The client has gone.
}

func (s *Server) answer(w http.ResponseWriter, r *http.Request) error {
	// The owner's browser passes the listener, for any page that it shows.
	if host, _, _ := net.SplitHostPort(r.Host); r.Header.Get("Origin") != "" || !slices.Contains([]string{"localhost", "127.0.0.1", "::1"}, host) {
		return refuse(http.StatusForbidden, "DENIED", "this registry answers only as localhost, and not to web pages")
	}
	reads := r.Method == http.MethodGet || r.Method == http.MethodHead
	switch {
	case reads && strings.TrimSuffix(r.URL.Path, "/") == "/v2":
		return writeJSON(w, struct{}{})
	case reads && r.URL.Path == "/v2/_catalog":
		return s.listRepositories(w, r)
	case reads && r.URL.Path == "/v2"+registries.IndexPath:
		return s.serveIndex(w)
	}
	m := route().FindStringSubmatch(r.URL.Path)
	if m == nil || len(m[1]) > maxRepository {
		return refuse(http.StatusNotFound, "NAME_INVALID", "the path names no repository's blob, manifest or tags")
	}
	switch repository, kind, last := m[1], m[2], m[3]; {
	case kind == "blobs/uploads":
		return s.upload(w, r, repository, last)
	case kind == "blobs" && reads:
		return s.serveBlob(w, r, digest.Digest(last), "BLOB_UNKNOWN")
	case kind == "manifests":
		return s.manifest(w, r, repository, last)
	case kind == "tags" && last == "list" && reads:
		return s.listTags(w, r, repository)
	}
	return errUnsupported
}

var errUnsupported = &refusal{http.StatusMethodNotAllowed, "UNSUPPORTED", "this registry does not offer that"}

func (s *Server) serveBlob(w http.ResponseWriter, r *http.Request, d digest.Digest, unknown string) error {
	w.Header().Set(registries.DigestHeader, d.String())
	err := s.Images.blobs().Serve(w, r, d)
	if errors.Is(err, fs.ErrNotExist) {
		return refuse(http.StatusNotFound, unknown, "the registry has no %s", d)
	}
	return err
}

func (s *Server) listRepositories(w http.ResponseWriter, r *http.Request) error {
	names, err := s.Images.Tags()
	if err != nil {
		return err
	}
	for i := range names {
		names[i], _, _ = strings.Cut(names[i], ":")
	}
	slices.Sort(names)
	return writeJSON(w, map[string]any{"repositories": page(w, r, slices.Compact(names))})
}

func (s *Server) listTags(w http.ResponseWriter, r *http.Request, repository string) error {
	names, err := s.Images.Tags()
	var tags []string
	for _, name := range names {
		if tag, ok := strings.CutPrefix(name, repository+":"); ok {
			tags = append(tags, tag)
		}
	}
	if err != nil {
		return err
	} else if tags == nil {
		return refuse(http.StatusNotFound, "NAME_UNKNOWN", "the registry has no tag of %s", repository)
	}
	return writeJSON(w, map[string]any{"name": repository, "tags": page(w, r, tags)})
}

// page returns the part of a sorted list that the request asks for.
func page(w http.ResponseWriter, r *http.Request, all []string) []string {
	last := r.URL.Query().Get("last")
	all = slices.DeleteFunc(append([]string{}, all...), func(name string) bool { return name <= last })
	if n, err := strconv.Atoi(r.URL.Query().Get("n")); err == nil && n >= 0 && n < len(all) {
		if all = all[:n]; n > 0 {
			w.Header().Set("Link", fmt.Sprintf(`<%s?n=%d&last=%s>; rel="next"`, r.URL.Path, n, all[n-1]))
		}
	}
	return all
}

func writeJSON(w http.ResponseWriter, value any) error {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(value) // The client has gone.
	return nil
}

// created ends a push of a blob or a manifest.
func created(w http.ResponseWriter, repository, kind string, d digest.Digest) error {
	w.Header().Set("Location", fmt.Sprintf("/v2/%s/%s/%s", repository, kind, d))
	w.Header().Set(registries.DigestHeader, d.String())
	w.WriteHeader(http.StatusCreated)
	return nil
}

// commit stores an upload, which must have the digest expected if that is set.
func commit(upload *imagestore.Upload, expected digest.Digest) (digest.Digest, error) {
	blob, err := upload.Commit(expected)
	if errors.Is(err, imagestore.ErrWrongDigest) {
		err = refuse(http.StatusBadRequest, "DIGEST_INVALID", "%v", err)
	}
	return blob.Digest, err
}

// Close ends the uploads that are under way.
func (s *Server) Close() { s.uploads.endAll() }

// Tidy removes what a crash has left. No server may be running.
func (im Images) Tidy() error { return im.blobs().Tidy() }
