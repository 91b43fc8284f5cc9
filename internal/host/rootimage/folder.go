package rootimage

import (
	"archive/tar"
	"cmp"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"
)

// IsRoot reports whether a folder holds a root file system.
func IsRoot(dir string) bool { return firstTopName(dir) != "" }

func firstTopName(dir string) string {
	i := slices.IndexFunc(topNames, func(name string) bool {
		_, err := os.Lstat(filepath.Join(dir, name))
		return err == nil
	})
	if i < 0 {
		return ""
	}
	return topNames[i]
}

// Pack writes a tar of a root folder, in which Detect finds it. The user's own files become root's.
func Pack(w io.Writer, dir string) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	entries, err := fs.ReadDir(root.FS(), ".")
	if err != nil {
		return err
	}
	p := packer{root, tar.NewWriter(w), map[[2]uint64]string{}}
	first := firstTopName(dir)
	for _, isFirst := range []bool{true, false} {
		for _, entry := range entries {
			switch {
			case (entry.Name() == first) != isFirst:
			case entry.IsDir():
				err = fs.WalkDir(root.FS(), entry.Name(), p.add)
			default:
				err = p.add(entry.Name(), entry, nil)
			}
			if err != nil {
				return err
			}
		}
	}
	return p.archive.Close()
}

type packer struct {
	root    *os.Root
	archive *tar.Writer
	// linked has the first name of each file that has several, by device and inode.
	linked map[[2]uint64]string
}

func (p packer) add(name string, entry fs.DirEntry, err error) error {
	if err != nil || entry.Type()&(fs.ModeSocket|fs.ModeDevice) != 0 {
		return err
	}
	info, err := p.root.Lstat(name)
	if err != nil {
		return err
	}
	st := info.Sys().(*syscall.Stat_t)
	h := &tar.Header{Name: name, Mode: int64(st.Mode & 0o7777), ModTime: info.ModTime(), Uid: imageID(st.Uid, os.Getuid()), Gid: imageID(st.Gid, os.Getgid())}
	id := [2]uint64{st.Dev, st.Ino}
	switch {
	case info.IsDir():
		h.Typeflag = tar.TypeDir
	case info.Mode()&fs.ModeSymlink != 0:
		h.Typeflag = tar.TypeSymlink
		h.Linkname, err = p.root.Readlink(name)
	case !info.Mode().IsRegular():
		h.Typeflag = tar.TypeFifo
	case p.linked[id] != "":
		h.Typeflag, h.Linkname = tar.TypeLink, p.linked[id]
	default:
		if h.Typeflag, h.Size = tar.TypeReg, info.Size(); st.Nlink > 1 {
			p.linked[id] = name
		}
	}
	if err := cmp.Or(err, p.archive.WriteHeader(h)); err != nil || h.Size == 0 {
		return err
	}
	f, err := p.root.Open(name)
	if err != nil {
		return err
	}
	defer f.Close()
	_, err = io.CopyN(p.archive, f, h.Size)
	return err
}

// imageID also makes root of an ID that no pod could have, such as a subordinate one.
func imageID(id uint32, own int) int {
	if int(id) == own || id > 65535 {
		return 0
	}
	return int(id)
}
