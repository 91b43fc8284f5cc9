// Package blobs is how a node speaks to the host's image store, over HTTP on
// nodefs.BlobSocketName. A blob is a layer, a config or a manifest.
package blobs

import (
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"kelp/internal/sys/wire"
)

const (
	// HeldPath lists the node's blobs (GET), and takes a new one (POST). With a
	// slash and a digest, it reads (GET, HEAD) or removes (DELETE) one.
	HeldPath = "/blobs"
	// DigestParameter, in a POST, is the digest that the blob must have.
	DigestParameter = "digest"

	// CachePath, with a slash and a digest, is a blob that some node has pulled.
	// POST makes it one of this node's. PUT says that the node has just pulled it.
	CachePath = "/cache"
	// KeyHeader stands for the logins of that pull. Only a node that gives the
	// same key gets the blob from the cache.
	KeyHeader = "Kelp-Key"
)

// The answers of HeldPath. A descriptor has only a digest and a size.
var (
	StoredFormat = wire.Format[ocispec.Descriptor]{MaxBytes: 4 << 10}
	ListFormat   = wire.Format[[]ocispec.Descriptor]{MaxBytes: 256 << 20}
)
