package snapshot

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/owners"
)

// Extract makes the empty folder data into the data of a restored node, and
// syncs it. The caller is the root of a namespace with the node's IDs; without
// keepOwners, it gets all the files. After a failure, data is of no use.
func Extract(r io.Reader, data string, keepOwners bool) error {
	root, err := os.OpenRoot(data)
	if err != nil {
		return err
	}
	defer root.Close()
	for _, dir := range Passages[1:] {
		if err := root.Mkdir(InData(dir), 0o755); err != nil {
			return err
		}
	}
	if err := root.Mkdir(InData(nodefs.PKI), 0o700); err != nil {
		return err
	}
	images, err := root.OpenFile(InData(PendingImages), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	x := &extractor{root: root, keepOwners: keepOwners, images: tar.NewWriter(images)}
	s, err := read(r, x.add)
	if err == nil {
		err = errors.Join(x.leaveFor(""), x.images.Close())
	}
	if err = errors.Join(err, images.Close()); err == nil && !s.ImagesFit() {
		err = root.Remove(InData(PendingImages))
	}
	if err != nil {
		return err
	}
	dir, err := root.Open(".")
	if err != nil {
		return err
	}
	defer dir.Close()
	return os.NewSyscallError("syncfs", unix.Syncfs(int(dir.Fd())))
}

type extractor struct {
	root       *os.Root
	keepOwners bool
	images     *tar.Writer
	// entered are the folders around the last entry. Each gets its mode, time
	// and default access list once its files are in it.
	entered []*tar.Header
}

func (x *extractor) add(h *tar.Header, content io.Reader) error {
	switch {
	case h.Name == ReportEntry:
		return nil
	case h.Name == ObjectsEntry:
		return x.writeFile(InData(Pending), h, content)
	case strings.HasPrefix(h.Name, ImagesPrefix):
		return addImageFile(x.images, h, content)
	case Keys[h.Name] != "":
		return x.writeFile(InData(Keys[h.Name]), h, content)
	}
	err := x.leaveFor(h.Name)
	if err != nil {
		return err
	}
	switch name := InData("/" + h.Name); h.Typeflag {
	case tar.TypeDir:
		x.entered = append(x.entered, h)
		return x.root.Mkdir(name, 0o700)
	case tar.TypeLink:
		return x.root.Link(InData("/"+h.Linkname), name)
	case tar.TypeReg:
		err = x.writeFile(name, h, content)
	case tar.TypeSymlink:
		err = x.root.Symlink(h.Linkname, name)
	case tar.TypeFifo:
		err = x.at(h, func(dir int, name string) error { return unix.Mknodat(dir, name, unix.S_IFIFO, 0) })
	case tar.TypeChar:
		err = x.at(h, func(dir int, name string) error { return unix.Mknodat(dir, name, unix.S_IFCHR, 0) })
	}
	if err != nil {
		return err
	}
	return x.finish(h)
}

// leaveFor finishes the folders that the entry called next is not in.
func (x *extractor) leaveFor(next string) error {
	for i := len(x.entered) - 1; i >= 0 && !strings.HasPrefix(next, x.entered[i].Name+"/"); i-- {
		if err := x.finish(x.entered[i]); err != nil {
			return err
		}
		x.entered = x.entered[:i]
	}
	return nil
}

// at calls f with the folder of a volume's file, and its name there.
func (x *extractor) at(h *tar.Header, f func(dir int, name string) error) error {
	dir, err := x.root.Open(path.Dir(InData("/" + h.Name)))
	if err != nil {
		return err
	}
	defer dir.Close()
	if err := f(int(dir.Fd()), path.Base(h.Name)); err != nil {
		return fmt.Errorf("/%s: %w", h.Name, err)
	}
	return nil
}

// finish gives a file all but its content. The owner comes first, since a change
// of it clears set-ID bits and capabilities.
func (x *extractor) finish(h *tar.Header) error {
	return x.at(h, func(dir int, name string) error {
		if x.keepOwners {
			if err := unix.Fchownat(dir, name, h.Uid, h.Gid, unix.AT_SYMLINK_NOFOLLOW); err != nil {
				return os.NewSyscallError("chown", err)
			}
		}
		for attribute, value := range attributesOf(h) {
			if uid, gid := owners.Highest(0, 0, map[string][]byte{attribute: value}); !x.keepOwners && max(uid, gid) > 0 {
				continue
			}
			if err := unix.Lsetxattr("/proc/self/fd/"+strconv.Itoa(dir)+"/"+name, attribute, value, 0); err != nil {
				return os.NewSyscallError("set the attribute "+attribute, err)
			}
		}
		if h.Typeflag != tar.TypeSymlink {
			if err := unix.Fchmodat(dir, name, uint32(h.Mode), 0); err != nil {
				return os.NewSyscallError("chmod", err)
			}
		}
		at := unix.Timespec{Sec: h.ModTime.Unix(), Nsec: int64(h.ModTime.Nanosecond())}
		return os.NewSyscallError("utimensat", unix.UtimesNanoAt(dir, name, []unix.Timespec{at, at}, unix.AT_SYMLINK_NOFOLLOW))
	})
}

// WriteFile leaves holes where the entry has holes or zeros.
func (x *extractor) writeFile(name string, h *tar.Header, content io.Reader) error {
	f, err := x.root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	err = eachRun(h, content, func(run []byte, offset int64) error {
		_, err := f.WriteAt(run, offset)
		return err
	})
	return errors.Join(err, f.Truncate(fileSize(h)), f.Close())
}
