package localregistry

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"oras.land/oras-go/v2/content"

	"kelp/internal/contract/registries"
)

const (
	maxIndex = 64 << 20
	// maxNesting is that of indexes and subjects.
	maxNesting = 8
	// answerTime is how long a small request may take.
	answerTime = 10 * time.Second
	// maxAhead is how far another host's clock may be ahead of this one's.
	maxAhead = 24 * time.Hour
)

// serveIndex answers another copy of the registry.
func (s *Server) serveIndex(w http.ResponseWriter) error {
	all, changed, err := s.Images.readStamped()
	if err != nil {
		return err
	}
	data, err := encode(all, changed)
	if err != nil {
		return err
	}
	w.Header().Set(registries.DigestHeader, digest.FromBytes(data).String())
	w.Header().Set("Content-Length", strconv.Itoa(len(data)))
	_, _ = w.Write(data) // The client has gone.
	return nil
}

// A Mirror repeats the pushes and removals of another copy of the registry. Of two
// changes to one name, the later wins. It trusts nothing that it reads.
type Mirror struct {
	Images Images
	// Ask reads a path below the other copy's /v2, and fails unless the answer is OK.
	Ask func(ctx context.Context, method, path string) (*http.Response, error)

	// done is the digest of the last index that was repeated in full.
	done string
}

// CatchUp costs one small request if nothing has changed.
func (m *Mirror) CatchUp(ctx context.Context) error {
	brief, cancel := context.WithTimeout(ctx, answerTime)
	defer cancel()
	answer, err := m.Ask(brief, http.MethodHead, registries.IndexPath)
	if err != nil {
		return err
	}
	answer.Body.Close()
	if m.done != "" && answer.Header.Get(registries.DigestHeader) == m.done {
		return nil
	}
	if answer, err = m.Ask(ctx, http.MethodGet, registries.IndexPath); err != nil {
		return err
	}
	defer answer.Body.Close()
	data, err := io.ReadAll(io.LimitReader(answer.Body, maxIndex))
	if err != nil {
		return err
	}
	theirs, when, err := decode(data)
	if err != nil {
		return fmt.Errorf("its index is damaged, or has more than %d MiB: %w", maxIndex>>20, err)
	}
	_, own, err := m.Images.readStamped()
	if err != nil {
		return err
	}
	var errs []error
	// The blobs come first and with no lock, since they may take long.
	for name, stamp := range when {
		if stamp <= own[name] {
			delete(when, name)
		} else if err := m.prepare(ctx, name, stamp, theirs); err != nil {
			delete(when, name)
			errs = append(errs, fmt.Errorf("%.300s: %w", name, err))
		}
	}
	if len(when) > 0 {
		errs = append(errs, m.Images.change(ctx, func(all index, changed stamps) error { return m.adopt(ctx, all, changed, theirs, when) }))
	}
	if err := cmp.Or(errs...); err != nil {
		return err
	}
	m.done = digest.FromBytes(data).String()
	return nil
}

func (m *Mirror) prepare(ctx context.Context, name string, stamp int64, theirs index) error {
	manifest, exists := theirs[name]
	repository, reference, byDigest := strings.Cut(name, "@")
	if !byDigest {
		repository, reference, _ = strings.Cut(name, ":")
	}
	switch path := route().FindStringSubmatch("/v2/" + repository + "/manifests/" + reference); {
	case path == nil || len(name) > 2*maxRepository || exists && byDigest && reference != manifest.Digest.String():
		return errors.New("it is no name of that image")
	case time.Until(time.Unix(0, stamp)) > maxAhead:
		return errors.New("it was changed in the future; set the hosts' clocks")
	case !exists:
		return nil
	}
	return m.copy(ctx, manifest, 0)
}

// adopt makes the changes that are still the newest.
func (m *Mirror) adopt(ctx context.Context, all index, changed stamps, theirs index, when stamps) error {
	for name, stamp := range when {
		if stamp <= changed[name] {
			continue
		}
		delete(all, name)
		if manifest, exists := theirs[name]; exists {
			// A prune may have taken a part meanwhile.
			if err := m.copy(ctx, manifest, 0); err != nil {
				return err
			}
			all[name] = ocispec.Descriptor{MediaType: manifest.MediaType, Digest: manifest.Digest, Size: manifest.Size}
		}
		changed[name] = stamp
	}
	// A pull reads a tag's manifest by its digest, which the other copy may have pruned before it knew of the tag.
	for name, manifest := range all {
		repository, _, _ := strings.Cut(name, ":")
		if byDigest := repository + "@" + manifest.Digest.String(); isTag(name) && all[byDigest].Digest == "" {
			all[byDigest] = manifest
			changed.touch(byDigest)
		}
	}
	return nil
}

// copy fetches what is missing of a blob, and of all that it names.
func (m *Mirror) copy(ctx context.Context, blob ocispec.Descriptor, depth int) error {
	if err := blob.Digest.Validate(); err != nil {
		return err
	} else if depth > maxNesting {
		return errors.New("its manifests nest too deep")
	}
	if _, held := m.Images.blobs().Has(blob.Digest); !held {
		if err := m.fetch(ctx, blob); err != nil {
			return err
		}
	}
	parts, err := content.Successors(ctx, m.Images.blobs(), blob)
	if err != nil {
		return err
	}
	subject := m.subjectOf(ctx, blob, parts)
	for _, part := range parts {
		// As at a push, these need not be here.
		if len(part.URLs) > 0 || part.Digest == subject {
			continue
		}
		if err := m.copy(ctx, part, depth+1); err != nil {
			return err
		}
	}
	return nil
}

// subjectOf returns the manifest to which one with these parts refers, if any.
func (m *Mirror) subjectOf(ctx context.Context, blob ocispec.Descriptor, parts []ocispec.Descriptor) digest.Digest {
	var header ocispec.Manifest
	if len(parts) > 0 {
		data, _ := content.FetchAll(ctx, m.Images.blobs(), blob) // It was just read.
		if json.Unmarshal(data, &header) == nil && header.Subject != nil {
			return header.Subject.Digest
		}
	}
	return ""
}

func (m *Mirror) fetch(ctx context.Context, blob ocispec.Descriptor) error {
	answer, err := m.Ask(ctx, http.MethodGet, registries.BlobsPath+blob.Digest.String())
	if err != nil {
		return err
	}
	defer answer.Body.Close()
	_, err = m.Images.store(io.LimitReader(answer.Body, blob.Size), blob.Digest)
	return err
}
