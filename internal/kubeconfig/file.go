package kubeconfig

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"kelp/internal/atomicfile"
)

const (
	maxSize = 16 << 20
	// staleLock is the age at which a lock must be from a writer that died.
	staleLock = 10 * time.Second
)

// Default returns the file that a new entry goes into, given $KUBECONFIG: as
// for kubectl, the first of its files that exists, or else the last.
func Default(env, home string) string {
	paths := slices.DeleteFunc(filepath.SplitList(env), func(p string) bool { return p == "" })
	if len(paths) == 0 {
		return filepath.Join(home, ".kube", "config")
	}
	for _, path := range paths {
		if _, err := os.Stat(path); err == nil {
			return path
		}
	}
	return paths[len(paths)-1]
}

// Check fails if Add could not edit the file at path for its content.
func Check(path string) error {
	_, _, err := read(path)
	return err
}

// Add puts e into the file at path, and makes it the current context if use is
// set or there is none.
func Add(ctx context.Context, path string, e Entry, use bool) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return edit(ctx, path, func(d document) bool {
		d.put(e)
		if use || value(d.root, currentContext) == "" {
			d.use(e.Name)
		}
		return true
	})
}

// Refresh updates e in the file at path, if it is still there.
func Refresh(ctx context.Context, path string, e Entry) error {
	return editOwn(ctx, path, e, func(d document) { d.put(e) })
}

// Remove takes e out of the file at path, if it is still there.
func Remove(ctx context.Context, path string, e Entry) error {
	return editOwn(ctx, path, e, func(d document) { d.remove(e.Name) })
}

func editOwn(ctx context.Context, path string, e Entry, change func(document)) error {
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return edit(ctx, path, func(d document) bool {
		own := d.holds(e)
		if own {
			change(d)
		}
		return own
	})
}

func edit(ctx context.Context, path string, change func(document) bool) error {
	unlock, err := lock(ctx, path)
	if err != nil {
		return fmt.Errorf("lock the kubeconfig %s: %w", path, err)
	}
	defer unlock()
	doc, before, err := read(path)
	if err != nil || !change(doc) {
		return err
	}
	after, err := doc.render()
	if err != nil || bytes.Equal(before, after) {
		return err
	}
	// A kubeconfig is often a link into a folder of dotfiles.
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	if err := atomicfile.Write(path, after, 0o600); err != nil {
		return fmt.Errorf("write the kubeconfig %s: %w", path, err)
	}
	return nil
}

func read(path string) (document, []byte, error) {
	var data []byte
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		err = nil
	case err != nil:
	case !info.Mode().IsRegular():
		err = errors.New("it is not a regular file")
	case info.Size() > maxSize:
		err = fmt.Errorf("it is larger than %d bytes", maxSize)
	default:
		data, err = os.ReadFile(path)
	}
	var doc document
	if err == nil {
		doc, err = parse(data)
	}
	if err != nil {
		return doc, nil, fmt.Errorf("read the kubeconfig %s: %w; mend it, or name another with --kubeconfig", path, err)
	}
	return doc, data, nil
}

// lock takes kubectl's lock, which is a file that exists.
func lock(ctx context.Context, path string) (unlock func(), err error) {
	path += ".lock"
	var age lockAge
	for {
		if f, err := os.OpenFile(path, os.O_CREATE|os.O_EXCL, 0o600); err == nil {
			f.Close()
			return func() { _ = os.Remove(path) }, nil
		} else if !errors.Is(err, fs.ErrExist) {
			return nil, err
		}
		if info, err := os.Lstat(path); err == nil && age.of(info.ModTime(), time.Now()) > staleLock {
			if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return nil, err
			}
		}
		select {
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case <-time.After(20 * time.Millisecond):
		}
	}
}

// lockAge tells how old a lock is, even if a file server's clock is ahead.
type lockAge struct{ made, firstSeen time.Time }

func (a *lockAge) of(made, now time.Time) time.Duration {
	// The wait for an earlier lock says nothing of this one.
	if a.firstSeen.IsZero() || !made.Equal(a.made) {
		a.made, a.firstSeen = made, now
	}
	return max(now.Sub(made), now.Sub(a.firstSeen))
}
