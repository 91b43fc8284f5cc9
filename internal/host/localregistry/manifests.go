package localregistry

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"io"
	"mime"
	"net/http"
	"strconv"
	"strings"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"oras.land/oras-go/v2/content"

	"kelp/internal/contract/registries"
)

const (
	maxManifest = 4 << 20
	maxTag      = 128
)

// manifest answers for a reference, which is a tag or a digest.
func (s *Server) manifest(w http.ResponseWriter, r *http.Request, repository, reference string) error {
	name := repository + ":" + reference
	if strings.Contains(reference, ":") {
		name = repository + "@" + reference
	}
	unknown := refuse(http.StatusNotFound, "MANIFEST_UNKNOWN", "the registry has no %s", name)
	switch r.Method {
	case http.MethodGet, http.MethodHead:
		all, changed, err := s.Images.readStamped()
		if isTag(name) {
			w.Header().Set(registries.ChangedHeader, strconv.FormatInt(changed[name], 10))
		}
		manifest, ok := all[name]
		if !ok {
			return cmp.Or(err, unknown)
		}
		w.Header().Set("Content-Type", manifest.MediaType)
		return s.serveBlob(w, r, manifest.Digest, "MANIFEST_UNKNOWN")
	case http.MethodDelete:
		if found, err := s.Images.Remove(r.Context(), name); err != nil || !found {
			return cmp.Or(err, unknown)
		}
		w.WriteHeader(http.StatusAccepted)
		return nil
	case http.MethodPut:
		if isTag(name) && (reference == "" || len(reference) > maxTag || strings.ContainsAny(reference[:1], ".-")) {
			return refuse(http.StatusBadRequest, "MANIFEST_INVALID", "%q is not a tag", reference)
		}
		return s.putManifest(w, r, repository, name)
	}
	return errUnsupported
}

func (s *Server) putManifest(w http.ResponseWriter, r *http.Request, repository, name string) error {
	data, err := io.ReadAll(io.LimitReader(r.Body, maxManifest+1))
	if err != nil {
		return err
	} else if len(data) > maxManifest {
		return refuse(http.StatusRequestEntityTooLarge, "MANIFEST_INVALID", "a manifest may have at most %d bytes", maxManifest)
	}
	var header ocispec.Manifest
	mediaType, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type"))
	err = json.Unmarshal(data, &header)
	manifest := content.NewDescriptorFromBytes(cmp.Or(header.MediaType, mediaType), data)
	var parts []ocispec.Descriptor
	if err == nil {
		parts, err = content.Successors(r.Context(), content.FetcherFunc(func(context.Context, ocispec.Descriptor) (io.ReadCloser, error) {
			return io.NopCloser(bytes.NewReader(data)), nil
		}), manifest)
	}
	if err != nil || parts == nil && manifest.MediaType != ocispec.MediaTypeImageIndex {
		return refuse(http.StatusBadRequest, "MANIFEST_INVALID", "this is neither an OCI nor a Docker manifest or index")
	}

	var retagged bool
	// The lock keeps a prune from taking a part between the check and the new name.
	if err := s.Images.change(r.Context(), func(all index, changed stamps) error {
		for _, part := range parts {
			elsewhere := len(part.URLs) > 0 || header.Subject != nil && part.Digest == header.Subject.Digest
			if size, held := s.Images.blobs().Has(part.Digest); !elsewhere && (!held || size != part.Size) {
				return refuse(http.StatusBadRequest, "MANIFEST_BLOB_UNKNOWN", "the registry has no %.200s of %d bytes", part.Digest, part.Size)
			}
		}
		_, expected, _ := strings.Cut(name, "@")
		if manifest.Digest, err = s.Images.store(bytes.NewReader(data), digest.Digest(expected)); err != nil {
			return err
		}
		retagged = isTag(name) && all[name].Digest != manifest.Digest
		all[name], all[repository+"@"+manifest.Digest.String()] = manifest, manifest
		changed.touch(name)
		changed.touch(repository + "@" + manifest.Digest.String())
		return nil
	}); err != nil {
		return err
	}
	if retagged {
		s.OnTag(name)
	}
	return created(w, repository, "manifests", manifest.Digest)
}

// store makes a blob of all that r has.
func (im Images) store(r io.Reader, expected digest.Digest) (digest.Digest, error) {
	upload, err := im.blobs().NewUpload()
	if err != nil {
		return "", err
	}
	defer upload.Close()
	if _, err := io.Copy(upload, r); err != nil {
		return "", err
	}
	return commit(upload, expected)
}
