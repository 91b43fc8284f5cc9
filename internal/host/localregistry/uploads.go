package localregistry

import (
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"sync"
	"time"

	"github.com/opencontainers/go-digest"

	"kelp/internal/host/imagestore"
)

// An upload may rest for maxRest between its requests, and maxResting may do so at once.
const (
	maxRest    = 10 * time.Minute
	maxResting = 256
)

// uploads are the blobs that wait for their next request, by ID.
type uploads struct {
	mu      sync.Mutex
	resting map[string]restingUpload
}

type restingUpload struct {
	*imagestore.Upload
	expiry *time.Timer
}

// take hands an upload to one request. It returns nil if there is none.
func (u *uploads) take(id string) *imagestore.Upload {
	u.mu.Lock()
	defer u.mu.Unlock()
	found, ok := u.resting[id]
	if ok {
		found.expiry.Stop()
		delete(u.resting, id)
	}
	return found.Upload
}

// rest keeps an upload, or closes it if there are too many.
func (u *uploads) rest(id string, upload *imagestore.Upload) error {
	u.mu.Lock()
	defer u.mu.Unlock()
	if len(u.resting) >= maxResting {
		upload.Close()
		return refuse(http.StatusTooManyRequests, "TOOMANYREQUESTS", "%d uploads are unfinished", maxResting)
	} else if u.resting == nil {
		u.resting = map[string]restingUpload{}
	}
	u.resting[id] = restingUpload{upload, time.AfterFunc(maxRest, func() {
		if abandoned := u.take(id); abandoned != nil {
			abandoned.Close()
		}
	})}
	return nil
}

func (u *uploads) endAll() {
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, upload := range u.resting {
		upload.expiry.Stop()
		upload.Close()
	}
	u.resting = nil
}

func (s *Server) upload(w http.ResponseWriter, r *http.Request, repository, id string) error {
	if r.Method == http.MethodPost && id == "" {
		return s.beginUpload(w, r, repository)
	}
	upload := s.uploads.take(id)
	if upload == nil {
		return refuse(http.StatusNotFound, "BLOB_UPLOAD_UNKNOWN", "no such upload is under way")
	}
	switch r.Method {
	case http.MethodDelete:
		upload.Close()
		w.WriteHeader(http.StatusNoContent)
		return nil
	case http.MethodPatch, http.MethodPut:
	default:
		return s.pauseUpload(w, repository, id, upload, http.StatusNoContent)
	}
	var start int64
	if _, err := fmt.Sscanf(r.Header.Get("Content-Range"), "%d-", &start); err == nil && start != upload.Size() {
		return s.pauseUpload(w, repository, id, upload, http.StatusRequestedRangeNotSatisfiable)
	}
	_, err := io.Copy(upload, r.Body)
	if err == nil && r.Method == http.MethodPatch {
		return s.pauseUpload(w, repository, id, upload, http.StatusAccepted)
	}
	defer upload.Close()
	expected := digest.Digest(r.URL.Query().Get("digest"))
	if err != nil {
		return err
	} else if expected == "" {
		return refuse(http.StatusBadRequest, "DIGEST_INVALID", "an upload ends with its digest")
	} else if _, err := commit(upload, expected); err != nil {
		return err
	}
	return created(w, repository, "blobs", expected)
}

func (s *Server) beginUpload(w http.ResponseWriter, r *http.Request, repository string) error {
	mounted, whole := digest.Digest(r.URL.Query().Get("mount")), digest.Digest(r.URL.Query().Get("digest"))
	if _, held := s.Images.blobs().Has(mounted); held {
		return created(w, repository, "blobs", mounted)
	} else if whole != "" {
		if _, err := s.Images.store(r.Body, whole); err != nil {
			return err
		}
		return created(w, repository, "blobs", whole)
	}
	upload, err := s.Images.blobs().NewUpload()
	if err != nil {
		return err
	}
	return s.pauseUpload(w, repository, rand.Text(), upload, http.StatusAccepted)
}

// pauseUpload tells the client how far an upload is, and where it goes on.
func (s *Server) pauseUpload(w http.ResponseWriter, repository, id string, upload *imagestore.Upload, status int) error {
	size := upload.Size()
	if err := s.uploads.rest(id, upload); err != nil {
		return err
	}
	w.Header().Set("Location", fmt.Sprintf("/v2/%s/blobs/uploads/%s", repository, id))
	w.Header().Set("Docker-Upload-Uuid", id)
	w.Header().Set("Range", fmt.Sprintf("0-%d", max(size-1, 0)))
	w.WriteHeader(status)
	return nil
}
