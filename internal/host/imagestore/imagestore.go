// Package imagestore keeps the blobs of all of a user's images, once each.
//
// Each node, and each cluster's registry, is a Holder: a folder of blobs that are
// named by their digests. The Store has a hard link to each blob, by which the next
// holder finds the same file. So a cluster's folder is complete by itself, and a
// blob with one link is held by nobody. Nodes never see these files, and the
// host computes every digest itself.
package imagestore

import (
	"context"
	"crypto/rand"
	_ "crypto/sha256" // Package digest knows only the hashes that are linked.
	_ "crypto/sha512"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"kelp/internal/sys/atomicfile"
)

// Store is the folder that all holders share. It need not exist.
type Store string

// Holder is one user of the store. It is a content.Fetcher of package oras.
type Holder struct {
	Store Store
	// Dir need not exist.
	Dir string
}

// blobFile is where dir has a blob. The digest must be valid.
func blobFile(dir string, d digest.Digest) string {
	return filepath.Join(dir, d.Algorithm().String(), d.Encoded())
}

// Open opens one of the holder's blobs.
func (h Holder) Open(d digest.Digest) (*os.File, error) {
	if d.Validate() != nil {
		return nil, fs.ErrNotExist
	}
	return os.Open(blobFile(h.Dir, d))
}

// Fetch is Open for a descriptor.
func (h Holder) Fetch(_ context.Context, blob ocispec.Descriptor) (io.ReadCloser, error) {
	return h.Open(blob.Digest)
}

// Has reports whether the holder has a blob, and its size.
func (h Holder) Has(d digest.Digest) (size int64, ok bool) {
	if d.Validate() != nil {
		return 0, false
	}
	info, err := os.Stat(blobFile(h.Dir, d))
	if err != nil {
		return 0, false
	}
	return info.Size(), true
}

// List returns the holder's blobs.
func (h Holder) List() (all []ocispec.Descriptor, _ error) {
	err := eachBlob(h.Dir, func(d digest.Digest, info fs.FileInfo) {
		all = append(all, ocispec.Descriptor{Digest: d, Size: info.Size()})
	})
	return all, err
}

// eachBlob passes over any other file, which is not kelp's.
func eachBlob(dir string, visit func(digest.Digest, fs.FileInfo)) error {
	for _, algorithm := range []digest.Algorithm{digest.SHA256, digest.SHA384, digest.SHA512} {
		entries, err := os.ReadDir(filepath.Join(dir, algorithm.String()))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		for _, entry := range entries {
			d := digest.NewDigestFromEncoded(algorithm, entry.Name())
			if info, err := entry.Info(); err == nil && info.Mode().IsRegular() && d.Validate() == nil {
				visit(d, info)
			}
		}
	}
	return nil
}

// Remove lets go of a blob. Its space is free after the store's next Sweep.
func (h Holder) Remove(d digest.Digest) error {
	if d.Validate() != nil {
		return fs.ErrNotExist
	}
	return os.Remove(blobFile(h.Dir, d))
}

// unfinished is the folder for files that are not yet blobs.
func (h Holder) unfinished() string { return filepath.Join(h.Dir, "unfinished") }

func (h Holder) tempName() (string, error) {
	return filepath.Join(h.unfinished(), rand.Text()), atomicfile.MkdirAll(h.unfinished(), 0o700)
}

// Tidy removes what a crash has left. No upload may be under way.
func (h Holder) Tidy() error { return os.RemoveAll(h.unfinished()) }

// share gives the holder the store's copy of a blob, if there is one and it is whole.
func (h Holder) share(d digest.Digest) bool {
	temp, err := h.tempName()
	if err != nil || os.Link(blobFile(string(h.Store), d), temp) != nil {
		return false
	}
	defer func() { _ = os.Remove(temp) }() // A rename onto the same file leaves it.
	return hasDigest(temp, d) && h.place(temp, d) == nil
}

func hasDigest(file string, d digest.Digest) bool {
	f, err := os.Open(file)
	if err != nil {
		return false
	}
	defer f.Close()
	actual, err := d.Algorithm().FromReader(f)
	return err == nil && actual == d
}

// place makes a synced file the holder's blob.
func (h Holder) place(temp string, d digest.Digest) error {
	file := blobFile(h.Dir, d)
	if err := atomicfile.MkdirAll(filepath.Dir(file), 0o700); err != nil {
		return err
	}
	if err := os.Rename(temp, file); err != nil {
		return err
	}
	return atomicfile.SyncDir(filepath.Dir(file))
}

// offer makes the holder's copy of a blob the store's. It syncs nothing, since a
// lost link costs only space.
func (h Holder) offer(d digest.Digest) error {
	shared := blobFile(string(h.Store), d)
	if err := os.MkdirAll(filepath.Dir(shared), 0o700); err != nil {
		return err
	}
	_ = os.Remove(shared) // It is absent or damaged.
	if err := os.Link(blobFile(h.Dir, d), shared); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}
