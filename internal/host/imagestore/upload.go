package imagestore

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"kelp/internal/sys/lockfile"
)

// ErrWrongDigest means that an upload is not the blob that it was said to be.
var ErrWrongDigest = errors.New("the content does not have the digest that was given")

// Upload is a blob that is being written.
type Upload struct {
	holder Holder
	file   *os.File
	sum    digest.Digester
	size   int64
	// Unshared is set by Commit if other holders cannot use the same file, and says why.
	Unshared error
}

// NewUpload begins a blob. The caller must close it.
func (h Holder) NewUpload() (*Upload, error) {
	temp, err := h.tempName()
	if err != nil {
		return nil, err
	}
	f, err := os.OpenFile(temp, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	return &Upload{holder: h, file: f, sum: digest.Canonical.Digester()}, nil
}

func (u *Upload) Write(p []byte) (int, error) {
	n, err := u.file.Write(p)
	u.sum.Hash().Write(p[:n])
	u.size += int64(n)
	return n, err
}

// Size counts the bytes so far.
func (u *Upload) Size() int64 { return u.size }

// Commit gives the holder the blob, on disk. If expected is set, it must have that digest.
func (u *Upload) Commit(expected digest.Digest) (ocispec.Descriptor, error) {
	blob, h := ocispec.Descriptor{Digest: u.sum.Digest(), Size: u.size}, u.holder
	if expected != "" && expected != blob.Digest {
		if expected.Validate() != nil || expected.Algorithm() == digest.Canonical || !hasDigest(u.file.Name(), expected) {
			return blob, ErrWrongDigest
		}
		blob.Digest = expected
	}
	// Several nodes of one host get the same blob at once, and the first must become the store's.
	defer h.Store.lock(blob.Digest)()
	if h.share(blob.Digest) {
		return blob, nil
	}
	if err := u.file.Sync(); err != nil {
		return blob, err
	}
	if err := h.place(u.file.Name(), blob.Digest); err != nil {
		return blob, err
	}
	u.Unshared = h.offer(blob.Digest)
	return blob, nil
}

// Close drops what has not been committed.
func (u *Upload) Close() {
	u.file.Close()
	_ = os.Remove(u.file.Name())
}

// lock waits for other holders that commit the same blob. Without the lock, the
// blob may be on disk twice, which is no reason to fail.
func (s Store) lock(d digest.Digest) (unlock func()) {
	_ = os.MkdirAll(string(s), 0o700)
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	f, err := lockfile.Wait(ctx, filepath.Join(string(s), d.Encoded()+".lock"), lockfile.Exclusive)
	if err != nil {
		return func() {}
	}
	return func() { removeLock(f) }
}

// removeLock removes a lock's file while the lock is still held.
func removeLock(f *os.File) {
	_ = os.Remove(f.Name())
	f.Close()
}

// removeOldLocks removes those of holders that were killed.
func (s Store) removeOldLocks() {
	entries, _ := os.ReadDir(string(s)) // What stays costs no space.
	for _, entry := range entries {
		encoded, isLock := strings.CutSuffix(entry.Name(), ".lock")
		if !isLock || digest.SHA256.Validate(encoded) != nil && digest.SHA512.Validate(encoded) != nil {
			continue
		}
		if f, err := lockfile.Try(filepath.Join(string(s), entry.Name()), lockfile.Exclusive); err == nil {
			removeLock(f)
		}
	}
}
