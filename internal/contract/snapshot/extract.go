package snapshot

import (
	"archive/tar"
	"encoding/json"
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

// A Place is the empty folder that becomes the data of a restored node.
type Place struct {
	Data string `json:"data"`
	// Without KeepOwners, the caller gets all the files.
	KeepOwners bool `json:"keepOwners"`
}

// Places say where a snapshot goes. What has no place is left out.
type Places struct {
	// Nodes are by name, and the node that saved the snapshot is "".
	Nodes map[string]Place `json:"nodes"`
	// Registry is the folder of the cluster's registry, which need not exist.
	Registry string `json:"registry,omitempty"`
	// Expected are the other nodes that are to join the restored cluster.
	Expected []string `json:"expected,omitempty"`
}

// Extract unpacks a snapshot, and syncs it. The caller is the root of a namespace with
// the nodes' IDs. After a failure, the folders are of no use.
func Extract(r io.Reader, to Places) error {
	nodes := map[string]*extractor{}
	for name, place := range to.Nodes {
		root, err := os.OpenRoot(place.Data)
		if err != nil {
			return err
		}
		defer root.Close()
		nodes[name] = &extractor{root: root, keepOwners: place.KeepOwners}
		if err := nodes[name].begin(); err != nil {
			return err
		}
		defer nodes[name].imagesFile.Close()
	}
	s, err := read(r, func(node string, h *tar.Header, content io.Reader) error {
		if isRegistry(h.Name) {
			return addRegistryFile(to.Registry, h, content)
		} else if x := nodes[node]; x != nil {
			return x.add(h, content)
		}
		return nil
	})
	if err != nil {
		return err
	}
	if x := nodes[""]; x != nil && len(to.Expected) > 0 {
		names, _ := json.Marshal(to.Expected) // Strings cannot fail.
		if err := x.root.WriteFile(InData(PendingNodes), names, 0o600); err != nil {
			return err
		}
	}
	for name, x := range nodes {
		contents := s.Of(name)
		if contents == nil {
			return fmt.Errorf("it has no node %s", name)
		} else if err := x.end(contents.ImagesFit()); err != nil {
			return err
		}
	}
	return nil
}

// extractor makes one node's data.
type extractor struct {
	root       *os.Root
	keepOwners bool
	imagesFile *os.File
	images     *tar.Writer
	// entered are the folders around the last entry. Each gets its mode, time
	// and default access list once its files are in it.
	entered []*tar.Header
}

func (x *extractor) begin() (err error) {
	for _, dir := range Passages[1:] {
		if err := x.root.Mkdir(InData(dir), 0o755); err != nil {
			return err
		}
	}
	if err := x.root.Mkdir(InData(nodefs.PKI), 0o700); err != nil {
		return err
	}
	x.imagesFile, err = x.root.OpenFile(InData(PendingImages), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	x.images = tar.NewWriter(x.imagesFile)
	return err
}

func (x *extractor) end(keepImages bool) error {
	err := errors.Join(x.leaveFor(""), x.images.Close(), x.imagesFile.Close())
	if err == nil && !keepImages {
		err = x.root.Remove(InData(PendingImages))
	}
	if err != nil {
		return err
	}
	dir, err := x.root.Open(".")
	if err != nil {
		return err
	}
	defer dir.Close()
	return os.NewSyscallError("syncfs", unix.Syncfs(int(dir.Fd())))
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
