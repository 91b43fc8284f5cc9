package owners

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/idblock"
)

// File is a file with the owners that its pod sees.
type File struct {
	// Path starts at the top of the walk, which is ".".
	Path string
	Stat unix.Stat_t
	// Attributes are its Portable extended attributes.
	Attributes map[string][]byte

	file *file
}

// Open opens a regular file for reading.
func (f File) Open() (*os.File, error) { return os.Open(f.file.procPath()) }

// Readlink returns a link's target.
func (f File) Readlink() (string, error) {
	target := make([]byte, unix.PathMax)
	n, err := unix.Readlinkat(f.file.fd, "", target)
	return string(target[:max(n, 0)]), os.NewSyscallError("readlink", err)
}

// Portable reports whether an extended attribute is one that pods set, and so
// belongs in a copy of their files.
func Portable(name string) bool { return strings.HasPrefix(name, "user.") || namesIDs(name) }

// Highest returns the highest user and group among a file's own and those that
// its attributes name.
func Highest(uid, gid uint32, attributes map[string][]byte) (uint32, uint32) {
	raising := func(top *uint32) func(uint32) (uint32, bool) {
		return func(id uint32) (uint32, bool) { *top = max(*top, id); return id, true }
	}
	change{raising(&uid), raising(&gid)}.inAttributes(attributes)
	return uid, gid
}

// Read visits top and all below it on the same mount, each folder before its
// files, as if every shifted folder had been unshifted. shifted gives the block
// of such a folder, and a zero one for any other path. visit may return fs.SkipDir.
func Read(top string, shifted func(path string) idblock.Block, visit func(File) error) error {
	f, err := open(unix.AT_FDCWD, top, 0)
	if err != nil {
		return err
	}
	defer f.close()
	return reader{top, shifted, visit}.read(f, ".", idblock.Block{}, 0)
}

type reader struct {
	top     string
	shifted func(string) idblock.Block
	visit   func(File) error
}

func (r reader) read(f *file, rel string, block idblock.Block, depth int) error {
	if depth > maxDepth {
		return fmt.Errorf("%.200s...: folders nest more than %d deep", path.Join(r.top, rel), maxDepth)
	}
	if own := r.shifted(rel); own.Size > 0 {
		block = own
	}
	names, err := r.show(f, rel, block)
	if errors.Is(err, fs.SkipDir) {
		return nil
	} else if err != nil {
		return fmt.Errorf("%s: %w", path.Join(r.top, rel), err)
	}
	for _, name := range names {
		child, err := f.child(name)
		if child != nil {
			err = r.read(child, path.Join(rel, name), block, depth+1)
			child.close()
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// show visits one file, and returns the names in it.
func (r reader) show(f *file, rel string, block idblock.Block) ([]string, error) {
	attributes, err := f.attributes(Portable)
	if err != nil {
		return nil, err
	}
	seen := File{Path: rel, Stat: f.stat, Attributes: attributes, file: f}
	if block.Size > 0 {
		c := change{block.UIDs().ToPod, block.GIDs().ToPod}
		seen.Stat.Uid, _ = c.uid(f.stat.Uid)
		seen.Stat.Gid, _ = c.gid(f.stat.Gid)
		c.inAttributes(attributes)
	}
	if err := r.visit(seen); err != nil {
		return nil, err
	}
	names, err := f.names()
	slices.Sort(names)
	return names, err
}
