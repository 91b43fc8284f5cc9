package snapshot

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"kelp/internal/layout"
	"kelp/internal/runtime/owners"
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
	if err := errors.Join(root.MkdirAll(inData(layout.Data), 0o755), root.Mkdir(inData(layout.PKI), 0o700)); err != nil {
		return err
	}
	x := &extractor{root: root, keepOwners: keepOwners}
	if _, err := read(r, x.add); err != nil {
		return err
	}
	if err := x.leaveFor(""); err != nil {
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
	// entered are the folders around the last entry. Each gets its mode, time
	// and default access list once its files are in it.
	entered []*tar.Header
}

func (x *extractor) add(h *tar.Header, content io.Reader) error {
	switch {
	case h.Name == reportEntry:
		return nil
	case h.Name == objectsEntry:
		return x.writeFile(inData(Pending), h.Size, content)
	case keys[h.Name] != "":
		return x.writeFile(inData(keys[h.Name]), h.Size, content)
	}
	err := x.leaveFor(h.Name)
	if err != nil {
		return err
	}
	switch name := inData("/" + h.Name); h.Typeflag {
	case tar.TypeDir:
		x.entered = append(x.entered, h)
		return x.root.Mkdir(name, 0o700)
	case tar.TypeLink:
		return x.root.Link(inData("/"+h.Linkname), name)
	case tar.TypeReg:
		err = x.writeFile(name, h.Size, content)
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
	dir, err := x.root.Open(path.Dir(inData("/" + h.Name)))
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

// writeFile leaves holes where content has zeros, so a sparse file stays so.
func (x *extractor) writeFile(name string, size int64, content io.Reader) error {
	f, err := x.root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	err = eachRun(content, func(run []byte, offset int64) error {
		_, err := f.WriteAt(run, offset)
		return err
	})
	return errors.Join(err, f.Truncate(size), f.Close())
}

const blockSize = 4096

type runBuffer [16 * blockSize]byte

var (
	runBuffers = sync.Pool{New: func() any { return new(runBuffer) }}
	emptyRun   runBuffer
)

// eachRun passes on content in pieces, but for those that are all zeros.
func eachRun(content io.Reader, take func(run []byte, offset int64) error) error {
	buf := runBuffers.Get().(*runBuffer)
	defer runBuffers.Put(buf)
	for offset := int64(0); ; {
		n, err := content.Read(buf[:])
		if !bytes.Equal(buf[:n], emptyRun[:n]) {
			if err := take(buf[:n], offset); err != nil {
				return err
			}
		}
		if offset += int64(n); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}
