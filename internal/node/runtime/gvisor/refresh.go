package gvisor

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"
)

// cachedMisses is how many names that it did not find gVisor remembers for a folder.
const cachedMisses = 1000

// A refresher shows a sandbox the names that another pod adds to the top of a
// shared claim, or removes there. gVisor forgets what it knows of any other folder
// once that is not in use, but never of the top.
type refresher struct {
	// original is a mount that caches nothing, and shared the containers' own.
	original, shared string

	names map[string]bool
	// changed is the top's time at the last look, and settled says that it was at
	// the one before too. Two changes can have the same time.
	changed time.Time
	settled bool
}

func (r *refresher) look() error {
	top, err := os.Stat(r.original)
	if err != nil {
		return err
	}
	same := top.ModTime().Equal(r.changed)
	if same && r.settled {
		return nil
	}
	entries, err := os.ReadDir(r.original)
	if err != nil {
		return err
	}
	names := map[string]bool{}
	for _, entry := range entries {
		names[entry.Name()] = true
	}
	if r.names != nil && r.isStale(names) {
		if err := r.forget(); err != nil {
			return err
		}
	}
	r.names, r.changed, r.settled = names, top.ModTime(), same
	return nil
}

// isStale reports whether the shared mount has missed a change since the last look.
func (r *refresher) isStale(now map[string]bool) bool {
	missing := func(dir, name string) bool {
		_, err := os.Lstat(filepath.Join(dir, name))
		return errors.Is(err, fs.ErrNotExist)
	}
	for name := range now {
		if !r.names[name] && missing(r.shared, name) && !missing(r.original, name) {
			return true
		}
	}
	for name := range r.names {
		if !now[name] {
			listed, _ := os.ReadDir(r.shared)
			return slices.ContainsFunc(listed, func(e fs.DirEntry) bool { return r.names[e.Name()] && !now[e.Name()] && missing(r.shared, e.Name()) })
		}
	}
	return false
}

// forget drops gVisor's list of the top by a change there, and crowds out its misses.
func (r *refresher) forget() error {
	marker := filepath.Join(r.shared, ".kelp-"+rand.Text())
	if err := errors.Join(os.Symlink(".", marker), os.Remove(marker)); err != nil {
		return err
	}
	for range 2 * cachedMisses {
		_, _ = os.Lstat(marker + rand.Text())
	}
	return nil
}
