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

	"kelp/internal/sys/atomicfile"
)

const maxSize = 16 << 20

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

// Check fails if Add could not edit the file at path.
func Check(path string) error {
	if _, _, err := read(path); err != nil {
		return err
	}
	_, err := writable(path)
	return err
}

// Holds reports whether the file at path has an entry for e's cluster.
func Holds(path string, e Entry) bool {
	doc, _, err := read(path)
	return err == nil && doc.holds(e)
}

// Add puts e into the file at path, and makes it the current context if use is
// set or there is none.
func Add(ctx context.Context, path string, e Entry, use bool) error {
	if err := atomicfile.MkdirAll(filepath.Dir(path), 0o700); err != nil {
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
	if doc, _, err := read(path); err != nil || !doc.holds(e) {
		return err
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
	target, err := writable(path)
	if err != nil {
		return err
	}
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
	// Whatever its mode was, it now holds a private key.
	if err := atomicfile.Write(target, after, 0o600); err != nil {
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
