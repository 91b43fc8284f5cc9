package imagestore

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/opencontainers/go-digest"
	"golang.org/x/sys/unix"
)

// The cache is the pulled blobs that nobody holds. Beside these limits, it takes
// at most a quarter of the space that would be free without it.
const (
	maxCacheAge  = 30 * 24 * time.Hour
	maxCacheSize = 10 << 30
)

// pulls has an empty file for each blob and each key with which it was pulled.
func (s Store) pulls() string { return filepath.Join(string(s), "pulls") }

func (s Store) pullFile(d digest.Digest, key string) string {
	return filepath.Join(s.pulls(), d.Encoded()+"."+digest.FromString(key).Encoded())
}

// remember opens a blob to the holders that know key. The caller's holder must have it.
func (s Store) remember(d digest.Digest, key string) error {
	if err := os.MkdirAll(s.pulls(), 0o700); err != nil {
		return err
	}
	return os.WriteFile(s.pullFile(d, key), nil, 0o600)
}

// claim gives the holder a blob that was pulled with the same key.
func (h Holder) claim(d digest.Digest, key string) bool {
	if d.Validate() != nil {
		return false
	}
	now := time.Now()
	return os.Chtimes(h.Store.pullFile(d, key), now, now) == nil && h.share(d)
}

// Sweep removes the blobs that nobody holds, but for the most recently pulled ones.
func (s Store) Sweep() error {
	var disk unix.Statfs_t
	_ = unix.Statfs(string(s), &disk) // With no store, there is nothing to keep.
	return s.sweep(func(unheld int64) int64 { return min(maxCacheSize, (int64(disk.Bavail)*disk.Frsize+unheld)/4) })
}

// Prune removes all blobs that nobody holds.
func (s Store) Prune() error { return s.sweep(func(int64) int64 { return -1 }) }

func (s Store) sweep(budget func(unheld int64) int64) error {
	type blob struct {
		digest digest.Digest
		size   int64
	}
	// The pulls are read first, since a blob is stored before its pull is noted.
	pulls, lastPull := s.readPulls()
	var unheld []blob
	var total int64
	stays := map[string]bool{}
	if err := eachBlob(string(s), func(d digest.Digest, info fs.FileInfo) {
		if stays[d.Encoded()] = true; info.Sys().(*syscall.Stat_t).Nlink == 1 {
			unheld, total = append(unheld, blob{d, info.Size()}), total+info.Size()
		}
	}); err != nil {
		return err
	}
	slices.SortFunc(unheld, func(a, b blob) int { return lastPull[b.digest.Encoded()].Compare(lastPull[a.digest.Encoded()]) })
	room := budget(total)
	for _, b := range unheld {
		if b.size <= room && time.Since(lastPull[b.digest.Encoded()]) < maxCacheAge {
			room -= b.size
			continue
		}
		if err := os.Remove(blobFile(string(s), b.digest)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		stays[b.digest.Encoded()] = false
	}
	for name, encoded := range pulls {
		if !stays[encoded] {
			_ = os.Remove(filepath.Join(s.pulls(), name)) // Another sweep may have been quicker.
		}
	}
	s.removeOldLocks()
	return nil
}

// readPulls returns the blob of each file in pulls, and when each blob was last pulled.
func (s Store) readPulls() (blobs map[string]string, last map[string]time.Time) {
	blobs, last = map[string]string{}, map[string]time.Time{}
	entries, _ := os.ReadDir(s.pulls()) // What cannot be read is not kept.
	for _, entry := range entries {
		encoded, key, _ := strings.Cut(entry.Name(), ".")
		if info, err := entry.Info(); err == nil && digest.SHA256.Validate(key) == nil {
			if blobs[entry.Name()] = encoded; info.ModTime().After(last[encoded]) {
				last[encoded] = info.ModTime()
			}
		}
	}
	return blobs, last
}
