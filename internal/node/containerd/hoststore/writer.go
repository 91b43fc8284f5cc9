package hoststore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"
	"time"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// InNodeRef starts the ref of a blob that stays in the node's own store.
const InNodeRef = "in-node-"

// Writer begins a blob. One that is closed unfinished cannot be resumed.
func (c *Content) Writer(ctx context.Context, opts ...content.WriterOpt) (content.Writer, error) {
	var wanted content.WriterOpts
	for _, opt := range opts {
		if err := opt(&wanted); err != nil {
			return nil, err
		}
	}
	// The metadata database has put a namespace and a number in front.
	if strings.Contains(wanted.Ref, "/"+InNodeRef) {
		return c.Store.Writer(ctx, opts...)
	}
	now := time.Now()
	w := &writer{content: c, sum: digest.Canonical.Digester(), status: content.Status{Ref: wanted.Ref, Total: wanted.Desc.Size, StartedAt: now, UpdatedAt: now}}
	if _, taken := c.writing.LoadOrStore(wanted.Ref, w); taken {
		return nil, fmt.Errorf("ref %s is being written: %w", wanted.Ref, errdefs.ErrUnavailable)
	}
	return w, nil
}

// Status says how far a writer is.
func (c *Content) Status(ctx context.Context, ref string) (content.Status, error) {
	if w, ok := c.writing.Load(ref); ok {
		return w.(*writer).Status()
	}
	return c.Store.Status(ctx, ref)
}

// Abort removes an unfinished blob, of which the host keeps nothing.
func (c *Content) Abort(ctx context.Context, ref string) error {
	if err := c.Store.Abort(ctx, ref); !errdefs.IsNotFound(err) {
		return err
	}
	return nil
}

// writer streams one blob to the host.
type writer struct {
	content *Content
	// upload begins with the first write.
	upload    *upload
	sum       digest.Digester
	committed digest.Digest

	mu     sync.Mutex
	status content.Status
}

type upload struct {
	pipe *io.PipeWriter
	// blob and err are set once done is closed.
	done chan struct{}
	blob ocispec.Descriptor
	err  error
}

var errAbandoned = errors.New("the blob was abandoned")

func (w *writer) begin() *upload {
	if w.upload == nil {
		r, pipe := io.Pipe()
		u := &upload{pipe: pipe, done: make(chan struct{})}
		go func() {
			defer close(u.done)
			u.blob, u.err = w.content.Host.store(context.Background(), r, "")
			r.Close()
		}()
		w.upload = u
	}
	return w.upload
}

func (w *writer) Write(p []byte) (int, error) {
	u := w.begin()
	n, err := u.pipe.Write(p)
	if err != nil {
		<-u.done
		return n, cmp.Or(u.err, err)
	}
	w.sum.Hash().Write(p)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.status.Offset, w.status.UpdatedAt = w.status.Offset+int64(n), time.Now()
	return n, nil
}

// Sync ends the blob. The metadata database calls it just before Commit, which
// would hold up all other writers for as long as the disk takes.
func (w *writer) Sync() error {
	u := w.begin()
	u.pipe.Close()
	<-u.done
	return u.err
}

// Commit checks the blob. If that fails, the garbage collector removes it.
func (w *writer) Commit(ctx context.Context, size int64, expected digest.Digest, _ ...content.Opt) error {
	defer w.Close()
	if err := w.Sync(); err != nil {
		return err
	}
	blob := &w.upload.blob
	if expected.Validate() == nil && expected.Algorithm() != blob.Digest.Algorithm() {
		resp, err := w.content.Host.open(ctx, blob.Digest, "")
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		if *blob, err = w.content.Host.store(ctx, resp.Body, expected); err != nil {
			return err
		}
	}
	if size > 0 && size != blob.Size || expected != "" && expected != blob.Digest {
		return fmt.Errorf("got %s of %d bytes, and expected %s of %d: %w", blob.Digest, blob.Size, expected, size, errdefs.ErrFailedPrecondition)
	}
	w.committed = blob.Digest
	return nil
}

// Digest is that of what has been written.
func (w *writer) Digest() digest.Digest {
	return cmp.Or(w.committed, w.sum.Digest())
}

func (w *writer) Status() (content.Status, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.status, nil
}

func (w *writer) Truncate(size int64) error {
	if size != 0 {
		return fmt.Errorf("a blob can only be begun anew: %w", errdefs.ErrInvalidArgument)
	}
	w.abandon()
	w.mu.Lock()
	defer w.mu.Unlock()
	w.upload, w.sum, w.status.Offset = nil, digest.Canonical.Digester(), 0
	return nil
}

// abandon does nothing to a blob that has ended.
func (w *writer) abandon() {
	if w.upload != nil {
		w.upload.pipe.CloseWithError(errAbandoned)
	}
}

func (w *writer) Close() error {
	w.abandon()
	w.content.writing.CompareAndDelete(w.status.Ref, w)
	return nil
}
