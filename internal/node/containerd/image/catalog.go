package image

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/distribution/reference"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"kelp/internal/contract/nodefs"
	"kelp/internal/sys/atomicfile"
)

// A Catalog is a folder with a file for each loaded image. It repeats what
// containerd's database says of them, so that either can be made from the other.
type Catalog string

// NodeCatalog is the node's.
const NodeCatalog Catalog = nodefs.ImageCatalog

type catalogEntry struct {
	Name   string             `json:"name"`
	Target ocispec.Descriptor `json:"target"`
}

func (c Catalog) file(name string) string {
	return filepath.Join(string(c), fmt.Sprintf("%x.json", sha256.Sum256([]byte(name))))
}

func (c Catalog) add(img images.Image) error {
	data, err := json.Marshal(catalogEntry{img.Name, img.Target})
	if err == nil {
		err = os.MkdirAll(string(c), 0o700)
	}
	if err != nil {
		return err
	}
	return atomicfile.Write(c.file(img.Name), data, 0o600)
}

// Has reports whether the catalog has the image that a pod means by a name with no digest.
func (c Catalog) Has(ref string) bool {
	named, err := reference.ParseDockerRef(ref)
	if err == nil {
		_, err = os.Stat(c.file(named.String()))
	}
	return err == nil
}

// Remove forgets a name, and reports whether the catalog had it.
func (c Catalog) Remove(name string) (bool, error) {
	if err := os.Remove(c.file(name)); errors.Is(err, fs.ErrNotExist) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	return true, atomicfile.SyncDir(string(c))
}

// read returns the entries by name. It passes over damaged files.
func (c Catalog) read() (map[string]ocispec.Descriptor, error) {
	files, err := filepath.Glob(filepath.Join(string(c), "*.json"))
	all := map[string]ocispec.Descriptor{}
	for _, file := range files {
		data, err := os.ReadFile(file)
		if err != nil {
			return nil, err
		}
		var e catalogEntry
		if json.Unmarshal(data, &e) == nil && file == c.file(e.Name) {
			all[e.Name] = e.Target
		}
	}
	return all, err
}

// Exists is false for a node that only a kelp without catalogs has run.
func (c Catalog) Exists() bool {
	_, err := os.Stat(string(c))
	return err == nil
}

// Follow makes the catalog agree with the images that the store has, and pins
// those that an earlier kelp loaded.
func (c Catalog) Follow(ctx context.Context, store images.Store) error {
	if err := os.MkdirAll(string(c), 0o700); err != nil {
		return err
	}
	listed, err := c.read()
	if err != nil {
		return err
	}
	all, err := store.List(ctx)
	if err != nil {
		return err
	}
	for _, img := range all {
		switch target, ok := listed[img.Name]; {
		case IsLoaded(img) && target.Digest != img.Target.Digest:
			err = c.add(img)
		case !IsLoaded(img) && ok: // A pull has taken the name.
			_, err = c.Remove(img.Name)
		}
		if err == nil && IsLoaded(img) && img.Labels[pinnedLabel] != pinned {
			_, err = store.Update(ctx, Pinned(img), "labels."+pinnedLabel)
		}
		if err != nil {
			return fmt.Errorf("record the image %s: %w", img.Name, err)
		}
	}
	return nil
}

// Missing returns the catalog's images that the store lacks, by name.
func (c Catalog) Missing(ctx context.Context, store images.Store) (missing []images.Image, _ error) {
	listed, err := c.read()
	if err != nil || len(listed) == 0 {
		return nil, err
	}
	all, err := store.List(ctx)
	for _, img := range all {
		delete(listed, img.Name)
	}
	for _, name := range slices.Sorted(maps.Keys(listed)) {
		missing = append(missing, Pinned(images.Image{Name: name, Target: listed[name]}))
	}
	return missing, err
}
