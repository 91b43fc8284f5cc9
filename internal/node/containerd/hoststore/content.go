package hoststore

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"sync"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"kelp/internal/contract/blobs"
)

// Content is what containerd's metadata database keeps its blobs in. New blobs go to
// the host. The node's own store still has those that an earlier kelp put there.
type Content struct {
	content.Store
	Host Client

	// writing has the writers by their refs.
	writing sync.Map
}

// Info describes a blob.
func (c *Content) Info(ctx context.Context, d digest.Digest) (content.Info, error) {
	info, err := c.Store.Info(ctx, d)
	if !errdefs.IsNotFound(err) {
		return info, err
	}
	size, err := c.Host.size(ctx, d)
	return content.Info{Digest: d, Size: size}, err
}

// Walk visits every blob. The metadata database gives it no filters.
func (c *Content) Walk(ctx context.Context, visit content.WalkFunc, _ ...string) error {
	// Upstream makes its folder with its first blob.
	if err := c.Store.Walk(ctx, visit); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	all, err := c.Host.list(ctx)
	for _, blob := range all {
		if err := visit(content.Info{Digest: blob.Digest, Size: blob.Size}); err != nil {
			return err
		}
	}
	return err
}

// Delete removes a blob, wherever it is.
func (c *Content) Delete(ctx context.Context, d digest.Digest) error {
	_, onHost := c.Host.ask(ctx, http.MethodDelete, blobs.HeldPath, d, nil)
	for _, err := range []error{onHost, c.Store.Delete(ctx, d)} {
		if err != nil && !errdefs.IsNotFound(err) {
			return err
		}
	}
	return nil
}

// ReaderAt opens a blob.
func (c *Content) ReaderAt(ctx context.Context, blob ocispec.Descriptor) (content.ReaderAt, error) {
	r, err := c.Store.ReaderAt(ctx, blob)
	if !errdefs.IsNotFound(err) {
		return r, err
	}
	size, err := c.Host.size(ctx, blob.Digest)
	if err != nil {
		return nil, err
	}
	// Like a file, the reader lasts until it is closed.
	ctx = context.WithoutCancel(ctx)
	return &reader{size: size, body: http.NoBody, open: func(offset, end int64) (*http.Response, error) {
		return c.Host.open(ctx, blob.Digest, fmt.Sprintf("%d-%d", offset, end-1))
	}}, nil
}

// reader asks first for no more than is read, since containerd's API opens a blob for
// each read, and a request that is dropped costs its connection. If the next read
// follows on, it asks for all the rest.
type reader struct {
	size int64
	open func(offset, end int64) (*http.Response, error)

	mu sync.Mutex
	// body has the blob from offset to end.
	body        io.ReadCloser
	offset, end int64
}

func (r *reader) Size() int64 { return r.size }

func (r *reader) ReadAt(p []byte, offset int64) (int, error) {
	end := min(offset+int64(len(p)), r.size)
	if offset >= r.size {
		return 0, io.EOF
	} else if len(p) == 0 {
		return 0, nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if offset != r.offset || end > r.end {
		asked := end
		if offset == r.offset && offset > 0 {
			asked = r.size
		}
		resp, err := r.open(offset, asked)
		if err != nil {
			return 0, err
		}
		r.body.Close()
		r.body, r.offset, r.end = resp.Body, offset, asked
	}
	n, err := io.ReadFull(r.body, p[:end-offset])
	if r.offset += int64(n); err == nil && n < len(p) {
		err = io.EOF
	}
	return n, err
}

func (r *reader) Close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.body.Close()
}
