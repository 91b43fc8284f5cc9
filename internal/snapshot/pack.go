package snapshot

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"kelp/internal/layout"
	"kelp/internal/runtime/idpool"
	"kelp/internal/runtime/owners"
)

// Packer writes a node's part of a snapshot. Call Keys, Objects, either Volumes
// or EmptyClaims, and Close.
type Packer struct {
	Report Report

	// data is the folder that the node knows as layout.Var.
	data string
	out  *tar.Writer
	// links has the entry of each file that has several names.
	links map[[2]uint64]string
}

// NewPacker returns a Packer for the node whose data is in the folder data.
func NewPacker(w io.Writer, data string) *Packer {
	return &Packer{data: data, out: tar.NewWriter(w), links: map[[2]uint64]string{}}
}

// Keys writes the cluster's lasting keys.
func (p *Packer) Keys() error {
	for _, name := range slices.Sorted(maps.Keys(keys)) {
		text, err := os.ReadFile(filepath.Join(p.data, inData(keys[name])))
		if err == nil {
			err = writeFile(p.out, name, text)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Objects returns the writer of etcd's snapshot, which has size bytes.
func (p *Packer) Objects(size int64) (io.Writer, error) {
	return p.out, p.out.WriteHeader(fixedHeader(objectsEntry, size))
}

// EmptyClaims writes each claim's folder as a new one is, so that its pod can start.
func (p *Packer) EmptyClaims() error {
	claims, err := os.ReadDir(filepath.Join(p.data, inData(layout.Volumes)))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	folder := func(dir string, mode int64) error {
		return p.out.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: dir[1:], Mode: mode, ModTime: time.Now()})
	}
	errs := []error{folder(layout.Volumes, 0o755)}
	for _, claim := range claims {
		errs = append(errs, folder(path.Join(layout.Volumes, claim.Name()), 0o777))
	}
	p.Report.Claims = len(claims)
	return errors.Join(errs...)
}

// Volumes writes all volumes, and warns of those that changed after since.
// shifted has the ones whose owners are in a pod's block, by their path in the node.
func (p *Packer) Volumes(shifted map[string]idpool.Block, since time.Time) error {
	err := p.walk(shifted, func(file string, f owners.File) error {
		if path.Dir(file) == layout.Volumes {
			p.Report.Claims++
		}
		return p.pack(file[1:], f)
	})
	if err != nil {
		return err
	}
	changed := map[string]bool{}
	err = p.walk(nil, func(file string, f owners.File) error {
		if file != layout.Volumes && time.Unix(f.Stat.Ctim.Unix()).After(since) {
			changed[volumeOf(file)] = true
		}
		return nil
	})
	for _, volume := range slices.Sorted(maps.Keys(changed)) {
		p.Report.Warnings = append(p.Report.Warnings, fmt.Sprintf("the volume %s changed while it was read, so its files may not be of one moment", volume))
	}
	return err
}

// walk visits the volumes' files by their path in the node.
func (p *Packer) walk(shifted map[string]idpool.Block, visit func(file string, f owners.File) error) error {
	blockOf := func(rel string) idpool.Block { return shifted[path.Join(layout.Var, rel)] }
	return owners.Read(p.data, blockOf, func(f owners.File) error {
		switch file := path.Join(layout.Var, f.Path); {
		case IsVolume(file):
			return visit(file, f)
		case slices.Contains(passages, file):
			return nil
		}
		return fs.SkipDir
	})
}

func (p *Packer) pack(name string, f owners.File) (err error) {
	h := &tar.Header{
		Format: tar.FormatPAX, Name: name, Mode: int64(f.Stat.Mode & 0o7777), Uid: int(f.Stat.Uid), Gid: int(f.Stat.Gid),
		ModTime: time.Unix(f.Stat.Mtim.Unix()), PAXRecords: map[string]string{},
	}
	for attribute, value := range f.Attributes {
		if strings.Contains(attribute, "=") {
			return fmt.Errorf("an archive cannot hold its attribute %q", attribute)
		}
		h.PAXRecords[attributePrefix+attribute] = string(value)
	}
	switch f.Stat.Mode & unix.S_IFMT {
	case unix.S_IFREG:
		return p.packRegular(h, f)
	case unix.S_IFDIR:
		h.Typeflag = tar.TypeDir
	case unix.S_IFLNK:
		h.Typeflag = tar.TypeSymlink
		if h.Linkname, err = f.Readlink(); err != nil {
			return err
		}
	case unix.S_IFIFO:
		h.Typeflag = tar.TypeFifo
	case unix.S_IFCHR:
		h.Typeflag, h.Devmajor, h.Devminor = tar.TypeChar, int64(unix.Major(f.Stat.Rdev)), int64(unix.Minor(f.Stat.Rdev))
	default:
		return nil // A socket ends with its server, and a node can make no block device.
	}
	return p.out.WriteHeader(h)
}

func (p *Packer) packRegular(h *tar.Header, f owners.File) error {
	if inode := [2]uint64{f.Stat.Dev, f.Stat.Ino}; p.links[inode] != "" && f.Stat.Nlink > 1 {
		h.Typeflag, h.Linkname = tar.TypeLink, p.links[inode]
		return p.out.WriteHeader(h)
	} else if f.Stat.Nlink > 1 {
		p.links[inode] = h.Name
	}
	content, err := f.Open()
	if err != nil {
		return err
	}
	defer content.Close()
	h.Typeflag, h.Size = tar.TypeReg, f.Stat.Size
	if err := p.out.WriteHeader(h); err != nil {
		return err
	}
	// A file that shrinks meanwhile is filled up, and its volume gets a warning.
	_, err = io.CopyN(p.out, io.MultiReader(content, zeros{}), h.Size)
	return err
}

type zeros struct{}

func (zeros) Read(p []byte) (int, error) {
	clear(p)
	return len(p), nil
}

// Close writes the report, by which a reader knows that nothing is missing.
func (p *Packer) Close() error {
	if err := writeJSON(p.out, reportEntry, p.Report); err != nil {
		return err
	}
	return p.out.Close()
}
