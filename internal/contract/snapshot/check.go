package snapshot

import (
	"archive/tar"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"math"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"kelp/internal/contract/owners"
)

// The limits of a snapshot.
const (
	maxEntries = 10_000_000
	maxPath    = 4096
	MaxKey     = 64 << 10
	maxJSON    = 4 << 20
	maxNodes   = 4096
	// maxReports bounds all nodes' reports together, which stay in memory.
	maxReports = 64 << 20
	// These bound what a report can put on the user's terminal.
	maxWarnings = 32
	maxText     = 1000
)

// checker judges one node's entries, in their order.
type checker struct {
	// isPart is set for a node that gives only its images and volumes.
	isPart bool
	// seen has each entry's type, by a hash of its name, which bounds the memory.
	seen map[[16]byte]byte
}

func newChecker(isPart bool) *checker { return &checker{isPart: isPart, seen: map[[16]byte]byte{}} }

func hashName(name string) [16]byte {
	sum := sha256.Sum256([]byte(name))
	return [16]byte(sum[:16])
}

func (c *checker) kind(name string) byte { return c.seen[hashName(name)] }

// admit returns the header with only what a snapshot may say, or refuses it.
func (c *checker) admit(h *tar.Header) (*tar.Header, error) {
	name := h.Name
	if h.Typeflag == tar.TypeDir {
		name = strings.TrimSuffix(name, "/")
	}
	clean := &tar.Header{Format: tar.FormatPAX, Typeflag: h.Typeflag, Name: name, Mode: 0o600, ModTime: h.ModTime}
	if h.Typeflag == tar.TypeReg {
		clean.Size = h.Size
	}
	var err error
	switch {
	case len(c.seen) >= maxEntries:
		err = fmt.Errorf("is past the limit of %d files", maxEntries)
	case len(name) > maxPath:
		err = fmt.Errorf("has a path of more than %d bytes", maxPath)
	case !filepath.IsLocal(name) || path.Clean(name) != name:
		err = errors.New("has a path that may lead out of the cluster's folder")
	case c.kind(name) != 0:
		err = errors.New("comes twice")
	case c.kind(ReportEntry) != 0:
		err = errors.New("comes after the end")
	case c.isPart && (Keys[name] != "" || name == ObjectsEntry || isRegistry(name)):
		err = errors.New("has no place in a node's part")
	case name == registryIndex:
		err = checkFixed(h, maxRegistryIndex)
	case Keys[name] != "":
		err = checkFixed(h, MaxKey)
	case name == ReportEntry:
		err = checkFixed(h, maxJSON)
	case name == ObjectsEntry:
		err = checkFixed(h, math.MaxInt64)
	case imageEntry.MatchString(name) || registryBlob.MatchString(name):
		if h.Typeflag != tar.TypeReg {
			err = errors.New("is not a file")
		}
	case IsVolume("/" + name):
		err = c.admitVolumeFile(h, clean)
	default:
		err = errors.New("has no place in a snapshot")
	}
	if err != nil {
		return nil, fmt.Errorf("the entry %.200q %w", h.Name, err)
	}
	c.seen[hashName(name)] = h.Typeflag
	return clean, nil
}

func checkFixed(h *tar.Header, limit int64) error {
	switch {
	case h.Typeflag != tar.TypeReg || h.Size == 0:
		return errors.New("is empty, or is not a file")
	case h.Size > limit:
		return fmt.Errorf("is larger than %d bytes", limit)
	}
	return nil
}

func (c *checker) admitVolumeFile(h, clean *tar.Header) error {
	// So no path leads through a link.
	if dir := path.Dir(clean.Name); c.kind(dir) != tar.TypeDir && !slices.Contains(Passages, "/"+dir) {
		return errors.New("is not in a folder of the snapshot, and may lead out of it")
	}
	if min(h.Uid, h.Gid) < 0 || max(h.Uid, h.Gid) >= math.MaxUint32 {
		return errors.New("has an owner that cannot exist")
	}
	clean.Mode, clean.Uid, clean.Gid = h.Mode&0o7777, h.Uid, h.Gid
	switch h.Typeflag {
	case tar.TypeReg, tar.TypeDir:
		clean.PAXRecords = maps.Clone(h.PAXRecords)
		maps.DeleteFunc(clean.PAXRecords, func(key, _ string) bool {
			name, ok := strings.CutPrefix(key, AttributePrefix)
			return (!ok || !owners.Portable(name)) && (key != SparseRecord || h.Typeflag != tar.TypeReg)
		})
		if fileSize(clean) < 0 {
			return errors.New("has a size that cannot be")
		}
	case tar.TypeLink:
		if c.kind(h.Linkname) != tar.TypeReg || !IsVolume("/"+h.Linkname) {
			return errors.New("is a hard link that leads out of the volumes")
		}
		clean.Linkname = h.Linkname
	case tar.TypeSymlink:
		if h.Linkname == "" || len(h.Linkname) >= maxPath {
			return errors.New("is a link with no possible target")
		}
		clean.Linkname = h.Linkname
	case tar.TypeFifo:
	default:
		// An overlay marks a deleted file with the device 0:0, which anyone may make.
		if h.Typeflag != tar.TypeChar || h.Devmajor != 0 || h.Devminor != 0 {
			return errors.New("is a device, or of an unknown type")
		}
	}
	return nil
}

// finish fails if an entry that every snapshot has was not seen.
func (c *checker) finish() error {
	if c.isPart {
		if c.kind(ReportEntry) == 0 {
			return fmt.Errorf("it lacks %s", ReportEntry)
		}
		return nil
	}
	for _, name := range append(slices.Sorted(maps.Keys(Keys)), ObjectsEntry, ReportEntry) {
		if c.kind(name) == 0 && name != RotationEntry {
			return fmt.Errorf("it lacks %s", name)
		}
	}
	return nil
}
