// Package hoststore is a node's use of the host's image store. containerd keeps
// its blobs there, so that an image's archive is on the host's disk once, and
// pulls look there before they ask a registry.
package hoststore

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"

	"github.com/containerd/errdefs"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"kelp/internal/contract/blobs"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/registries"
)

// Client speaks the protocol of package blobs.
type Client struct{ transport *http.Transport }

// NodeSocket is where the host answers.
const NodeSocket = nodefs.Sockets + "/" + nodefs.BlobSocketName

// NewClient returns a client of the host at socket.
func NewClient(socket string) Client {
	t := registries.NewTransport(func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", socket)
	}, nil)
	t.ResponseHeaderTimeout = 0 // The host may have gigabytes to sync.
	return Client{t}
}

func (c Client) do(ctx context.Context, method, path string, header http.Header, body io.Reader) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, method, "http://host"+path, body)
	if err != nil {
		return nil, err
	}
	if header != nil {
		req.Header = header
	}
	resp, err := c.transport.RoundTrip(req)
	if err != nil {
		return nil, fmt.Errorf("reach the host's image store: %w", err)
	} else if resp.StatusCode < http.StatusMultipleChoices {
		return resp, nil
	}
	defer resp.Body.Close()
	if resp.StatusCode == http.StatusNotFound {
		return nil, fmt.Errorf("the host's image store has no %s: %w", path, errdefs.ErrNotFound)
	}
	text, _ := io.ReadAll(io.LimitReader(resp.Body, 4<<10))
	return nil, fmt.Errorf("the host's image store: %s", cmp.Or(strings.TrimSpace(string(text)), resp.Status))
}

// ask makes a request about one blob, and returns the length of the answer.
func (c Client) ask(ctx context.Context, method, path string, d digest.Digest, header http.Header) (int64, error) {
	resp, err := c.do(ctx, method, path+"/"+d.String(), header, nil)
	if err != nil {
		return 0, err
	}
	return resp.ContentLength, resp.Body.Close()
}

func (c Client) size(ctx context.Context, d digest.Digest) (int64, error) {
	return c.ask(ctx, http.MethodHead, blobs.HeldPath, d, nil)
}

// open reads one of the node's blobs, or only a range of it such as "0-99".
func (c Client) open(ctx context.Context, d digest.Digest, bytes string) (*http.Response, error) {
	header := http.Header{}
	if bytes != "" {
		header.Set("Range", "bytes="+bytes)
	}
	return c.do(ctx, http.MethodGet, blobs.HeldPath+"/"+d.String(), header, nil)
}

func (c Client) list(ctx context.Context) ([]ocispec.Descriptor, error) {
	resp, err := c.do(ctx, http.MethodGet, blobs.HeldPath, nil, nil)
	if err != nil {
		return nil, err
	}
	return blobs.ListFormat.Receive(ctx, resp.Body)
}

// store returns once content is on the host's disk. expected may be empty.
func (c Client) store(ctx context.Context, content io.Reader, expected digest.Digest) (ocispec.Descriptor, error) {
	resp, err := c.do(ctx, http.MethodPost, blobs.HeldPath+"?"+blobs.DigestParameter+"="+expected.String(), nil, content)
	if err != nil {
		return ocispec.Descriptor{}, err
	}
	return blobs.StoredFormat.Receive(ctx, resp.Body)
}

// Pull reads a blob that some node has pulled with the same key, or else the one that
// download returns, which the cache then keeps for that key. It also returns the size.
func (c Client) Pull(ctx context.Context, d digest.Digest, key string, download func() (io.ReadCloser, int64, error)) (io.ReadCloser, int64, error) {
	if err := d.Validate(); err != nil {
		return nil, 0, err
	}
	header := http.Header{blobs.KeyHeader: {key}}
	if _, err := c.ask(ctx, http.MethodPost, blobs.CachePath, d, header); err == nil {
		if resp, err := c.open(ctx, d, ""); err == nil {
			return resp.Body, resp.ContentLength, nil
		}
	}
	body, size, err := download()
	if err != nil {
		return nil, 0, err
	}
	return &verified{ReadCloser: body, verifier: d.Verifier(), left: size, then: func() {
		_, _ = c.ask(ctx, http.MethodPut, blobs.CachePath, d, header) // Or else the next node downloads it too.
	}}, size, nil
}

// verified calls then once the whole blob has come. Only that shows that the key opens it.
type verified struct {
	io.ReadCloser
	verifier digest.Verifier
	left     int64
	then     func()
}

func (v *verified) Read(p []byte) (int, error) {
	n, err := v.ReadCloser.Read(p)
	_, _ = v.verifier.Write(p[:n]) // A hash takes all.
	if v.left -= int64(n); n > 0 && v.left == 0 && v.verifier.Verified() {
		v.then()
	}
	return n, err
}
