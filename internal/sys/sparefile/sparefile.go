// Package sparefile keeps small JSON files whose content nothing else knows. Each
// has a spare copy beside it, from which it is put back if it is lost or damaged.
package sparefile

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"kelp/internal/sys/atomicfile"
)

// Prefix starts the name of a spare copy.
const Prefix = ".spare-"

func spareOf(path string) string {
	return filepath.Join(filepath.Dir(path), Prefix+filepath.Base(path))
}

// Write replaces the record at path, and makes its folder if need be.
func Write(path string, value any) error {
	if err := atomicfile.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return Replace(path, value)
}

// Replace is Write for a folder that must not come back once it has been removed.
func Replace(path string, value any) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	if err := atomicfile.Write(path, data, 0o600); err != nil {
		return err
	}
	// It needs no sync: after a power cut, the record itself is whole.
	return os.WriteFile(spareOf(path), data, 0o600)
}

// Read decodes the record at path. If there is none, the error is fs.ErrNotExist.
func Read(path string, into any) error {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) || err == nil && !json.Valid(data) {
		if spare, _ := os.ReadFile(spareOf(path)); json.Valid(spare) {
			data, err = spare, atomicfile.Write(path, spare, 0o600)
		}
	}
	if err != nil {
		return err
	}
	if err := json.Unmarshal(data, into); err != nil {
		return fmt.Errorf("%s is damaged: %w", path, err)
	}
	return nil
}

// Remove removes the record at path.
func Remove(path string) error {
	if err := os.RemoveAll(spareOf(path)); err != nil {
		return err
	}
	return os.Remove(path)
}

// Glob returns the paths of the records in dir whose names match, also of those
// that only their spare is left of.
func Glob(dir, pattern string) ([]string, error) {
	paths, err := filepath.Glob(filepath.Join(dir, pattern))
	spares, _ := filepath.Glob(filepath.Join(dir, Prefix+pattern))
	for _, spare := range spares {
		paths = append(paths, filepath.Join(dir, strings.TrimPrefix(filepath.Base(spare), Prefix)))
	}
	slices.Sort(paths)
	return slices.Compact(paths), err
}
