package imagestore

import (
	"errors"
	"io"
	"io/fs"
	"net/http"
	"sync"
	"time"

	"github.com/opencontainers/go-digest"

	"kelp/internal/contract/blobs"
)

// maxPulls bounds the pulls that a node has announced and not yet stored.
const maxPulls = 1024

// NodeServer gives a node its own blobs, and those of the cache for which it has a key.
// It trusts nothing that the node sends.
type NodeServer struct {
	Holder Holder

	mu sync.Mutex
	// pulls has the key of each announced pull. It counts only once the node has
	// shown that it has the content.
	pulls    map[digest.Digest]string
	unshared error
}

// Handler speaks the protocol of package blobs.
func (s *NodeServer) Handler() http.Handler {
	mux := http.NewServeMux()
	for pattern, answer := range map[string]func(http.ResponseWriter, *http.Request, digest.Digest) error{
		"GET " + blobs.HeldPath:                  s.list,
		"POST " + blobs.HeldPath:                 s.store,
		"GET " + blobs.HeldPath + "/{digest}":    s.Holder.Serve,
		"DELETE " + blobs.HeldPath + "/{digest}": s.remove,
		"POST " + blobs.CachePath + "/{digest}":  s.claim,
		"PUT " + blobs.CachePath + "/{digest}":   s.announce,
	} {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			err := answer(w, r, digest.Digest(r.PathValue("digest")))
			if errors.Is(err, fs.ErrNotExist) {
				http.NotFound(w, r)
			} else if err != nil {
				http.Error(w, err.Error(), http.StatusInternalServerError)
			}
		})
	}
	return mux
}

// Unshared says why the last blob could not be shared with other holders, if it could not.
func (s *NodeServer) Unshared() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.unshared
}

// Serve answers a GET or a HEAD with one of the holder's blobs.
func (h Holder) Serve(w http.ResponseWriter, r *http.Request, d digest.Digest) error {
	f, err := h.Open(d)
	if err != nil {
		return err
	}
	defer f.Close()
	if w.Header().Get("Content-Type") == "" {
		w.Header().Set("Content-Type", "application/octet-stream")
	}
	http.ServeContent(w, r, "", time.Time{}, f)
	return nil
}

func (s *NodeServer) list(w http.ResponseWriter, _ *http.Request, _ digest.Digest) error {
	all, err := s.Holder.List()
	if err != nil {
		return err
	}
	return blobs.ListFormat.Write(w, all)
}

func (s *NodeServer) store(w http.ResponseWriter, r *http.Request, _ digest.Digest) error {
	upload, err := s.Holder.NewUpload()
	if err != nil {
		return err
	}
	defer upload.Close()
	if _, err := io.CopyBuffer(upload, r.Body, make([]byte, 256<<10)); err != nil {
		return err
	}
	blob, err := upload.Commit(digest.Digest(r.URL.Query().Get(blobs.DigestParameter)))
	if err != nil {
		return err
	}
	s.mu.Lock()
	key, pulled := s.pulls[blob.Digest]
	delete(s.pulls, blob.Digest)
	s.unshared = upload.Unshared
	s.mu.Unlock()
	if pulled {
		_ = s.Holder.Store.remember(blob.Digest, key) // The next node then pulls it too.
	}
	return blobs.StoredFormat.Write(w, blob)
}

func (s *NodeServer) remove(_ http.ResponseWriter, _ *http.Request, d digest.Digest) error {
	if err := s.Holder.Remove(d); err != nil {
		return err
	}
	return s.Holder.Store.Sweep()
}

func (s *NodeServer) claim(_ http.ResponseWriter, r *http.Request, d digest.Digest) error {
	if !s.Holder.claim(d, r.Header.Get(blobs.KeyHeader)) {
		return fs.ErrNotExist
	}
	return nil
}

func (s *NodeServer) announce(_ http.ResponseWriter, r *http.Request, d digest.Digest) error {
	key := r.Header.Get(blobs.KeyHeader)
	if d.Validate() != nil || len(key) > 256 {
		return errors.New("want a digest, and a key of at most 256 bytes")
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.pulls == nil || len(s.pulls) >= maxPulls {
		s.pulls = map[digest.Digest]string{}
	}
	s.pulls[d] = key
	return nil
}
