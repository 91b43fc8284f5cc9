// Package snapshotpack reads a node's keys and volumes into its part of a snapshot. A
// running node does that itself, and the host does it for one that is stopped.
package snapshotpack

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

	"kelp/internal/contract/idblock"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/owners"
	"kelp/internal/contract/snapshot"
	"kelp/internal/sys/untrusted"
)

// Packer writes a node's part of a snapshot. Call Keys, ImageFile for any
// images, Objects, either Volumes or EmptyClaims, Part for each other node, and Close.
// Another node leaves out Keys and Objects.
type Packer struct {
	Report snapshot.Report

	// data is the folder that the node knows as nodefs.Var.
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
	data, err := os.OpenRoot(p.data)
	if err != nil {
		return err
	}
	defer data.Close()
	for _, name := range slices.Sorted(maps.Keys(snapshot.Keys)) {
		text, err := untrusted.ReadFile(data, snapshot.InData(snapshot.Keys[name]), snapshot.MaxKey)
		if name == snapshot.RotationEntry && errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err == nil {
			err = snapshot.WriteFile(p.out, name, text)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Objects returns the writer of etcd's snapshot, which has size bytes.
func (p *Packer) Objects(size int64) (io.Writer, error) {
	return p.out, p.out.WriteHeader(snapshot.FixedHeader(snapshot.ObjectsEntry, size))
}

// EmptyClaims writes each claim's folder as a new one is, so that its pod can start.
func (p *Packer) EmptyClaims() error {
	claims, err := os.ReadDir(filepath.Join(p.data, snapshot.InData(nodefs.Volumes)))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	folder := func(dir string, mode int64) error {
		return p.out.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: dir[1:], Mode: mode, ModTime: time.Now()})
	}
	errs := []error{folder(nodefs.Volumes, 0o755)}
	for _, claim := range claims {
		errs = append(errs, folder(path.Join(nodefs.Volumes, claim.Name()), 0o777))
	}
	p.Report.Claims = len(claims)
	return errors.Join(errs...)
}

// Volumes writes all volumes, and warns of those that changed after since.
// shifted has the ones whose owners are in a pod's block, by their path in the node.
func (p *Packer) Volumes(shifted map[string]idblock.Block, since time.Time) error {
	err := walkVolumes(p.data, shifted, func(file string, f owners.File) error {
		if path.Dir(file) == nodefs.Volumes {
			p.Report.Claims++
		}
		return p.pack(file[1:], f)
	})
	if err != nil {
		return err
	}
	changed := map[string]bool{}
	err = walkVolumes(p.data, nil, func(file string, f owners.File) error {
		if file != nodefs.Volumes && time.Unix(f.Stat.Ctim.Unix()).After(since) {
			changed[snapshot.VolumeOf(file)] = true
		}
		return nil
	})
	for _, volume := range slices.Sorted(maps.Keys(changed)) {
		p.Report.Warnings = append(p.Report.Warnings, fmt.Sprintf("the volume %s changed while it was read, so its files may not be of one moment", volume))
	}
	return err
}

// walkVolumes visits the volumes' files by their path in the node.
func walkVolumes(data string, shifted map[string]idblock.Block, visit func(file string, f owners.File) error) error {
	blockOf := func(rel string) idblock.Block { return shifted[path.Join(nodefs.Var, rel)] }
	return owners.Read(data, blockOf, func(f owners.File) error {
		switch file := path.Join(nodefs.Var, f.Path); {
		case snapshot.IsVolume(file):
			return visit(file, f)
		case slices.Contains(snapshot.Passages, file):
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
		h.PAXRecords[snapshot.AttributePrefix+attribute] = string(value)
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
	return packContent(p.out, h, content)
}

// Part copies what another Packer has written of the named node. With no name, it
// is this node's own images and volumes, and its report becomes this one's.
func (p *Packer) Part(node string, part io.Reader) error {
	report, err := snapshot.CopyPart(p.out, node, part)
	if node == "" {
		p.Report.Claims, p.Report.LoadedImages = report.Claims, report.LoadedImages
		p.Report.Warnings = append(p.Report.Warnings, report.Warnings...)
	}
	return err
}

// Close writes the report, by which a reader knows that nothing is missing.
func (p *Packer) Close() error {
	if err := snapshot.WriteJSON(p.out, snapshot.ReportEntry, p.Report); err != nil {
		return err
	}
	return p.out.Close()
}

// ImageFile writes one file of the loaded images' OCI layout.
func (p *Packer) ImageFile(name string, size int64, content io.Reader) error {
	return snapshot.CopyEntry(p.out, snapshot.ImagesPrefix+name, size, content)
}
