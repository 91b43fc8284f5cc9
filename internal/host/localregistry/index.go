package localregistry

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"oras.land/oras-go/v2/content"

	"kelp/internal/host/imagestore"
	"kelp/internal/sys/atomicfile"
	"kelp/internal/sys/lockfile"
)

// Images is the folder of a registry, which need not exist. As in an OCI layout, it has
// blobs and an index. The index names each manifest REPOSITORY@DIGEST, and also
// REPOSITORY:TAG if it has that tag.
type Images struct {
	Store imagestore.Store
	Dir   string
}

func (im Images) blobs() imagestore.Holder {
	return imagestore.Holder{Store: im.Store, Dir: filepath.Join(im.Dir, ocispec.ImageBlobsDir)}
}

func (im Images) indexFile() string { return filepath.Join(im.Dir, ocispec.ImageIndexFile) }

// index has the manifests by name.
type index map[string]ocispec.Descriptor

func isTag(name string) bool { return !strings.Contains(name, "@") }

// stamps has the time of each name's last change, in Unix nanoseconds. A name that has
// a stamp and no manifest was removed. The registries of a cluster agree by them.
type stamps map[string]int64

// stampPrefix and a name are an annotation of the index.
const stampPrefix = "kelp.changed/"

// keepRemovals is how long another registry may be away and still learn of a removal.
const keepRemovals = 90 * 24 * time.Hour

func (im Images) read() (index, error) {
	all, _, err := im.readStamped()
	return all, err
}

func (im Images) readStamped() (index, stamps, error) {
	data, err := os.ReadFile(im.indexFile())
	if errors.Is(err, fs.ErrNotExist) {
		return index{}, stamps{}, nil
	} else if err != nil {
		return nil, nil, err
	}
	all, changed, err := decode(data)
	if err != nil {
		return nil, nil, fmt.Errorf("%s is damaged (%w); remove it, and push your images again", im.indexFile(), err)
	}
	return all, changed, nil
}

func decode(data []byte) (index, stamps, error) {
	var stored ocispec.Index
	if err := json.Unmarshal(data, &stored); err != nil {
		return nil, nil, err
	}
	all, changed := index{}, stamps{}
	for _, manifest := range stored.Manifests {
		name := manifest.Annotations[ocispec.AnnotationRefName]
		manifest.Annotations = nil
		all[name], changed[name] = manifest, 1 // Older than any stamp, and newer than none.
	}
	for key, value := range stored.Annotations {
		if name, ok := strings.CutPrefix(key, stampPrefix); ok {
			changed[name], _ = strconv.ParseInt(value, 10, 64)
		}
	}
	return all, changed, nil
}

func encode(all index, changed stamps) ([]byte, error) {
	stored := ocispec.Index{Versioned: specs.Versioned{SchemaVersion: 2}, Annotations: map[string]string{}}
	for _, name := range slices.Sorted(maps.Keys(all)) {
		manifest := all[name]
		manifest.Annotations = map[string]string{ocispec.AnnotationRefName: name}
		stored.Manifests = append(stored.Manifests, manifest)
	}
	for name, stamp := range changed {
		if _, exists := all[name]; exists || time.Since(time.Unix(0, stamp)) < keepRemovals {
			stored.Annotations[stampPrefix+name] = strconv.FormatInt(stamp, 10)
		}
	}
	return json.Marshal(stored)
}

// touch stamps a name as changed now, and later than before whatever the hosts' clocks say.
func (s stamps) touch(name string) { s[name] = max(time.Now().UnixNano(), s[name]+1) }

// change edits the index under a lock, since commands do so too.
func (im Images) change(ctx context.Context, edit func(index, stamps) error) error {
	if err := atomicfile.MkdirAll(im.Dir, 0o700); err != nil {
		return err
	}
	lock, err := lockfile.Wait(ctx, filepath.Join(im.Dir, "lock"), lockfile.Exclusive)
	if err != nil {
		return err
	}
	defer lock.Close()
	all, changed, err := im.readStamped()
	if err == nil {
		err = edit(all, changed)
	}
	if err != nil {
		return err
	}
	return im.write(all, changed)
}

func (im Images) write(all index, changed stamps) error {
	data, err := encode(all, changed)
	if err != nil {
		return err
	}
	return atomicfile.Write(im.indexFile(), data, 0o600)
}

// Tags lists each REPOSITORY:TAG.
func (im Images) Tags() (tags []string, _ error) {
	all, err := im.read()
	for name := range all {
		if isTag(name) {
			tags = append(tags, name)
		}
	}
	slices.Sort(tags)
	return tags, err
}

// Remove removes a tag, or a manifest with all its tags, and reports whether there was one.
func (im Images) Remove(ctx context.Context, name string) (found bool, _ error) {
	err := im.change(ctx, func(all index, changed stamps) error {
		_, found = all[name]
		repository, removed, byDigest := strings.Cut(name, "@")
		for other, manifest := range all {
			if other == name || byDigest && strings.HasPrefix(other, repository+":") && manifest.Digest.String() == removed {
				delete(all, other)
				changed.touch(other)
			}
		}
		return nil
	})
	return found, err
}

// pushTime is how long a blob may wait for its manifest.
const pushTime = 24 * time.Hour

// Prune lets go of all that no tag leads to.
func (im Images) Prune(ctx context.Context) error {
	if _, err := os.Stat(im.Dir); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return im.change(ctx, func(all index, changed stamps) error {
		tagged, pushed := map[digest.Digest]bool{}, map[digest.Digest]bool{}
		for name, manifest := range all {
			_ = im.reach(ctx, manifest, pushed) // What a damaged one named goes later, by its age.
			if !isTag(name) {
				continue
			} else if err := im.reach(ctx, manifest, tagged); err != nil {
				return fmt.Errorf("the registry's image %s is damaged (%w); push it again, or remove it with kelp image rm", name, err)
			}
		}
		for name, manifest := range all {
			if !tagged[manifest.Digest] {
				delete(all, name)
				changed.touch(name)
			}
		}
		// The index comes first, so that a crash leaves no name without its blobs.
		if err := im.write(all, changed); err != nil {
			return err
		}
		held, err := im.blobs().List()
		for _, blob := range held {
			if !tagged[blob.Digest] && (pushed[blob.Digest] || im.age(blob.Digest) > pushTime) {
				err = errors.Join(err, im.blobs().Remove(blob.Digest))
			}
		}
		return err
	})
}

// reach adds a blob and all that it names to found.
func (im Images) reach(ctx context.Context, blob ocispec.Descriptor, found map[digest.Digest]bool) error {
	if _, held := im.blobs().Has(blob.Digest); found[blob.Digest] || !held {
		return nil
	}
	found[blob.Digest] = true
	parts, err := content.Successors(ctx, im.blobs(), blob)
	for _, part := range parts {
		err = errors.Join(err, im.reach(ctx, part, found))
	}
	return err
}

// age is the time since a blob last got a link.
func (im Images) age(d digest.Digest) time.Duration {
	f, err := im.blobs().Open(d)
	if err != nil {
		return 0
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return 0
	}
	return time.Since(time.Unix(info.Sys().(*syscall.Stat_t).Ctim.Unix()))
}
