package layer

import (
	"archive/tar"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	continuity "github.com/containerd/continuity/fs"
	"github.com/moby/sys/user"
	"golang.org/x/sys/unix"
)

// A change is one way in which an unpacked layer may differ from its archive.
type change string

const (
	newOwner     change = "belong to nobody, since their owners are beyond the node's IDs"
	noAttribute  change = "lack an extended attribute that the node cannot set"
	leftOut      change = "are left out, since they are devices or links to nothing"
	openToOwners change = "are open to their owner, since the file server would otherwise refuse the node"
)

// fitter changes each entry of one layer into what the node can make.
type fitter struct {
	root string
	// uids and gids count the node's IDs, which run from 0 with no gap.
	uids, gids int
	// modesBind is set where even the node's root is held to files' modes.
	modesBind bool

	// last is the latest entry, and attributes are those that it still lacks.
	last       string
	attributes map[string]string

	counts   map[change]int
	examples map[change]string
}

func newFitter(root string) (*fitter, error) {
	uids, uidErr := user.CurrentProcessUIDMap()
	gids, gidErr := user.CurrentProcessGIDMap()
	f := &fitter{
		root: root, uids: size(uids), gids: size(gids), modesBind: modesBind(root),
		attributes: map[string]string{}, counts: map[change]int{}, examples: map[change]string{},
	}
	return f, errors.Join(uidErr, gidErr)
}

func size(ids []user.IDMap) (total int) {
	for _, line := range ids {
		total += int(line.Count)
	}
	return total
}

// modesBind tries to write to a read-only folder. An NFS server refuses that, since
// it knows nothing of the node's capabilities.
func modesBind(root string) bool {
	dir, err := os.MkdirTemp(root, ".kelp-trial-")
	if err != nil {
		return false
	}
	defer func() { _ = os.RemoveAll(dir) }() // An empty folder of ours can always be removed.
	return os.Chmod(dir, 0o500) == nil && errors.Is(os.Mkdir(filepath.Join(dir, "inner"), 0o700), fs.ErrPermission)
}

// fit is an archive.Filter.
func (f *fitter) fit(h *tar.Header) (keep bool, _ error) {
	f.setAttributes()
	if strings.HasPrefix(filepath.Base(h.Name), ".wh.") {
		return true, nil // Of a whiteout, only the name counts.
	}
	if !f.fitType(h) {
		return false, nil
	}
	f.fitOwner(h)
	f.fitMode(h)
	f.takeAttributes(h)
	return true, nil
}

func (f *fitter) fitType(h *tar.Header) (keep bool) {
	const gnuDumpFolder, gnuVolumeLabel = 'D', 'V'
	switch h.Typeflag {
	case tar.TypeReg, tar.TypeDir, tar.TypeFifo:
		return true
	case tar.TypeXGlobalHeader, gnuVolumeLabel:
		return false
	case gnuDumpFolder:
		h.Typeflag = tar.TypeDir
		return true
	case tar.TypeChar, tar.TypeBlock:
	case tar.TypeSymlink:
		keep = h.Linkname != ""
	case tar.TypeLink:
		// Its target may be a device that was left out.
		_, err := os.Lstat(f.path(h.Linkname))
		keep = !errors.Is(err, fs.ErrNotExist)
	default:
		// POSIX asks this for any other type. The reader has filled a sparse file's holes.
		h.Typeflag = tar.TypeReg
		return true
	}
	// A container never sees its image's /dev.
	if !keep && !strings.HasPrefix(filepath.Join("/", h.Name), "/dev/") {
		f.note(leftOut, h.Name)
	}
	return keep
}

func (f *fitter) fitOwner(h *tar.Header) {
	if f.uids == 1 {
		h.Uid, h.Gid = 0, 0 // With a single ID, no file has an owner of its own.
		return
	}
	changed := false
	fit := func(id *int, count int, setID int64) {
		const nobody = 65534
		if *id < 0 || *id >= count {
			// The program would otherwise run as a user that its author did not mean.
			*id, h.Mode, changed = min(nobody, count-1), h.Mode&^setID, true
		}
	}
	fit(&h.Uid, f.uids, unix.S_ISUID)
	fit(&h.Gid, f.gids, unix.S_ISGID)
	if changed {
		f.note(newOwner, h.Name)
	}
}

func (f *fitter) fitMode(h *tar.Header) {
	var needed int64 = 0o600
	if h.Typeflag == tar.TypeDir {
		needed = 0o700
	}
	if f.modesBind && h.Typeflag != tar.TypeSymlink && h.Mode&needed != needed {
		h.Mode |= needed
		f.note(openToOwners, h.Name)
	}
}

// takeAttributes keeps an entry's extended attributes from upstream, to which one
// that cannot be set is fatal.
func (f *fitter) takeAttributes(h *tar.Header) {
	f.last = h.Name
	for key, value := range h.PAXRecords {
		name, ok := strings.CutPrefix(key, "SCHILY.xattr.")
		if !ok {
			continue
		}
		delete(h.PAXRecords, key)
		// These belong to the builder's own storage, and overlayfs would act on its own.
		if name != "security.selinux" && !strings.HasPrefix(name, "user.overlay.") && !strings.HasPrefix(name, "trusted.overlay.") {
			f.attributes[name] = value
		}
	}
}

// setAttributes gives the latest entry its attributes, once that entry exists.
func (f *fitter) setAttributes() {
	var lost []string
	for name, value := range f.attributes {
		if unix.Lsetxattr(f.path(f.last), name, []byte(value), 0) != nil {
			lost = append(lost, name)
		}
	}
	if clear(f.attributes); len(lost) > 0 {
		f.note(noAttribute, f.last+": "+slices.Min(lost))
	}
}

// path returns where an entry is, or "" if the links on the way to it form a loop.
func (f *fitter) path(name string) string {
	dir, base := filepath.Split(filepath.Join("/", name))
	dir, err := continuity.RootPath(f.root, dir)
	if err != nil {
		return ""
	}
	return filepath.Join(dir, base)
}

func (f *fitter) note(c change, name string) {
	if f.counts[c]++; f.counts[c] == 1 {
		f.examples[c] = name
	}
}

// String lists the changes so far.
func (f *fitter) String() string {
	var parts []string
	for _, c := range slices.Sorted(maps.Keys(f.counts)) {
		parts = append(parts, fmt.Sprintf("files %s (%d, the first %.80q)", c, f.counts[c], f.examples[c]))
	}
	return strings.Join(parts, "; ")
}
