// Package owners makes files belong to a pod that has a block of IDs of its
// own. Where the kernel allows it an ID-mapped mount does that, and no file
// changes. Elsewhere the files are shifted: their owners move into the block.
package owners

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/idblock"
)

// Shift moves the owners of path, and of all below it on the same mount, into
// b. A block has none of the IDs that it stands for, so a second Shift changes
// nothing, and one that was cut short can be repeated or undone. The top
// changes last.
func Shift(path string, b idblock.Block) error {
	return walk(path, change{b.UIDs().ToNode, b.GIDs().ToNode}.apply)
}

// Unshift is the reverse of Shift.
func Unshift(path string, b idblock.Block) error {
	return walk(path, change{b.UIDs().ToPod, b.GIDs().ToPod}.apply)
}

// ShiftSubPath shifts the file rel below root, and the folders on the way to it.
func ShiftSubPath(root, rel string, b idblock.Block) error {
	top, err := open(unix.AT_FDCWD, root, 0)
	if err != nil {
		return err
	}
	defer top.close()
	for ; rel != "." && rel != "" && err == nil; rel = filepath.Dir(rel) {
		var f *file
		if f, err = open(top.fd, rel, below); err == nil {
			err = change{b.UIDs().ToNode, b.GIDs().ToNode}.apply(f)
			f.close()
		}
	}
	return err
}

// Shifted reports whether path itself is owned by a user of b.
func Shifted(path string, b idblock.Block) bool {
	var st unix.Stat_t
	return unix.Stat(path, &st) == nil && st.Uid-b.UID < b.Size
}

// Check fails if a file at or below path has an owner that a pod with b lacks.
// Unshift could take such an owner for one that Shift gave.
func Check(path string, b idblock.Block) error {
	uids, gids := b.UIDs(), b.GIDs()
	return walk(path, func(f *file) error {
		_, user := uids.ToNode(f.stat.Uid)
		_, group := gids.ToNode(f.stat.Gid)
		if !user || !group {
			return fmt.Errorf("it belongs to %d:%d, which is beyond the pod's %d IDs", f.stat.Uid, f.stat.Gid, b.Size)
		}
		return nil
	})
}

// IDs returns the users and groups that own a file at or below path.
func IDs(path string) ([]uint32, error) {
	found := map[uint32]bool{}
	err := walk(path, func(f *file) error {
		found[f.stat.Uid], found[f.stat.Gid] = true, true
		return nil
	})
	return slices.Sorted(maps.Keys(found)), err
}

// change gives the new number of a user and of a group.
type change struct {
	uid, gid func(uint32) (uint32, bool)
}

const capabilityAttribute = "security.capability"

// namesIDs reports whether an extended attribute can hold users or groups.
func namesIDs(attribute string) bool {
	return attribute == capabilityAttribute || attribute == "system.posix_acl_access" || attribute == "system.posix_acl_default"
}

// apply changes one file. The kernel clears a file's set-ID bits and
// capabilities when its owner changes, so they are put back.
func (c change) apply(f *file) error {
	uid, _ := c.uid(f.stat.Uid)
	gid, _ := c.gid(f.stat.Gid)
	if uid == f.stat.Uid && gid == f.stat.Gid {
		return nil
	}
	attributes, err := f.attributes(namesIDs)
	if err != nil {
		return err
	}
	if err := unix.Fchownat(f.fd, "", int(uid), int(gid), unix.AT_EMPTY_PATH); err != nil {
		return os.NewSyscallError("chown", err)
	}
	if f.stat.Mode&(unix.S_ISUID|unix.S_ISGID) != 0 {
		if err := unix.Chmod(f.procPath(), f.stat.Mode&^unix.S_IFMT); err != nil {
			return os.NewSyscallError("chmod", err)
		}
	}
	c.inAttributes(attributes)
	for name, value := range attributes {
		if err := unix.Setxattr(f.procPath(), name, value, 0); err != nil {
			return os.NewSyscallError("set "+name, err)
		}
	}
	return nil
}

// inAttributes changes the users and groups that extended attributes name.
func (c change) inAttributes(attributes map[string][]byte) {
	for name, value := range attributes {
		if name == capabilityAttribute {
			c.inCapability(value)
		} else if namesIDs(name) {
			c.inACL(value)
		}
	}
}

// inCapability changes the root user that ends a version 3 capability. Version
// 2 has none, and holds in every namespace below the node's.
func (c change) inCapability(value []byte) {
	if len(value) == 24 {
		rewrite(value[20:], c.uid)
	}
}

// inACL changes the named users and groups of an access control list.
func (c change) inACL(value []byte) {
	const header, entry, namedUser, namedGroup = 4, 8, 2, 8
	for i := header; i+entry <= len(value); i += entry {
		switch binary.LittleEndian.Uint16(value[i:]) {
		case namedUser:
			rewrite(value[i+4:], c.uid)
		case namedGroup:
			rewrite(value[i+4:], c.gid)
		}
	}
}

func rewrite(field []byte, to func(uint32) (uint32, bool)) {
	id, _ := to(binary.LittleEndian.Uint32(field))
	binary.LittleEndian.PutUint32(field, id)
}

// attributes returns those of the wanted extended attributes that f has.
func (f *file) attributes(wanted func(name string) bool) (map[string][]byte, error) {
	if kind := f.stat.Mode & unix.S_IFMT; kind != unix.S_IFREG && kind != unix.S_IFDIR {
		return nil, nil
	}
	list, err := sized(func(buf []byte) (int, error) { return unix.Listxattr(f.procPath(), buf) })
	if errors.Is(err, unix.EOPNOTSUPP) {
		return nil, nil
	} else if err != nil {
		return nil, os.NewSyscallError("listxattr", err)
	}
	found := map[string][]byte{}
	for name := range strings.SplitSeq(string(list), "\x00") {
		if wanted(name) {
			if found[name], err = sized(func(buf []byte) (int, error) { return unix.Getxattr(f.procPath(), name, buf) }); err != nil {
				return nil, os.NewSyscallError("get "+name, err)
			}
		}
	}
	return found, nil
}

// sized asks for a value's size, and then for the value.
func sized(read func([]byte) (int, error)) ([]byte, error) {
	size, err := read(nil)
	if err != nil || size == 0 {
		return nil, err
	}
	buf := make([]byte, size)
	size, err = read(buf)
	return buf[:max(size, 0)], err
}
