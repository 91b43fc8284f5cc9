package rootimage

import (
	"archive/tar"
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"reflect"
	"strings"

	"github.com/apptainer/sif/v2/pkg/sif"
	"github.com/diskfs/go-diskfs/backend"
	"github.com/diskfs/go-diskfs/filesystem/squashfs"
)

const (
	unpackHint = "unpack it with apptainer build --sandbox FOLDER FILE, and load the folder"
	maxDepth   = 500
)

// copySIF copies the SIF's system partition.
func (r *Root) copySIF(l *layer, temp string) (architecture string, notes []string, err error) {
	file := r.file
	if file == nil {
		if file, err = tempFile(temp); err != nil {
			return "", nil, err
		}
		defer file.Close()
		if _, err := io.Copy(file, r.stream); err != nil {
			return "", nil, err
		}
	}
	// Both libraries trust the numbers in a file.
	defer func() {
		if fault := recover(); fault != nil {
			err = fmt.Errorf("the SIF is corrupt (%v)", fault)
		}
	}()
	info, err := file.Stat()
	if err != nil {
		return "", nil, err
	}
	if err := checkDescriptorCount(file); err != nil {
		return "", nil, err
	}
	image, err := sif.LoadContainer(file, sif.OptLoadWithCloseOnUnload(false))
	if err != nil {
		return "", nil, fmt.Errorf("the SIF is truncated or corrupt: %w", err)
	}
	system, err := image.GetDescriptor(sif.WithPartitionType(sif.PartPrimSys))
	if err != nil {
		return "", nil, fmt.Errorf("the SIF has no system partition (%w); kelp cannot load a SIF of data or of OCI blobs", err)
	}
	kind, _, architecture, err := system.PartitionMetadata()
	switch {
	case err != nil:
		return "", nil, err
	case kind != sif.FsSquash:
		return "", nil, fmt.Errorf("the SIF's file system is %v, and kelp reads only plain squashfs; %s", kind, unpackHint)
	case system.Offset()+system.Size() > info.Size():
		return "", nil, fmt.Errorf("the SIF is truncated: it has %d bytes of %d", info.Size(), system.Offset()+system.Size())
	}
	if overlays, _ := image.GetDescriptors(sif.WithPartitionType(sif.PartOverlay)); len(overlays) > 0 {
		notes = append(notes, "the SIF has an overlay, and the image lacks what was written to that")
	}
	files, err := squashfs.Read(partition{section: io.NewSectionReader(file, system.Offset(), system.Size())}, system.Size(), 0, 0)
	if err == nil {
		err = (&squashCopy{files, l, map[uint64]string{}}).folder("", 0)
	}
	if _, isHosts := errors.AsType[*fs.PathError](err); err != nil && !isHosts {
		err = fmt.Errorf("read the SIF's files: %w; if Apptainer can run it, %s", err, unpackHint)
	}
	return architecture, notes, err
}

// checkDescriptorCount comes before the library, which allocates them all.
func checkDescriptorCount(file *os.File) error {
	const countAt, limit = 88, 1 << 16
	var count int64
	if err := binary.Read(io.NewSectionReader(file, countAt, 8), binary.LittleEndian, &count); err != nil || count < 0 || count > limit {
		return errors.New("the SIF's header is truncated or corrupt")
	}
	return nil
}

// partition is all that the library needs of a disk to read from it.
type partition struct {
	backend.Storage
	section *io.SectionReader
}

func (p partition) ReadAt(b []byte, offset int64) (int, error) { return p.section.ReadAt(b, offset) }

type squashCopy struct {
	files *squashfs.FileSystem
	layer *layer
	// names has the first name of each inode.
	names map[uint64]string
}

func (c *squashCopy) folder(dir string, depth int) error {
	if depth > maxDepth {
		return fmt.Errorf("its folders are nested more than %d deep", maxDepth)
	}
	entries, err := c.files.ReadDir("/" + dir)
	if err != nil {
		return err
	}
	for _, info := range entries {
		if name := info.Name(); name == "" || name == "." || name == ".." || strings.Contains(name, "/") {
			return fmt.Errorf("it has a file called %q", name)
		}
		name := path.Join(dir, info.Name())
		if err = c.file(name, info.Sys().(squashfs.FileStat)); err == nil && info.IsDir() {
			err = c.folder(name, depth+1)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *squashCopy) file(name string, f squashfs.FileStat) (err error) {
	mode, inode := inodeOf(f)
	h := &tar.Header{Name: name, Mode: int64(mode & 0o7777), ModTime: f.ModTime(), Uid: int(f.UID()), Gid: int(f.GID())}
	first, seen := c.names[inode]
	if !seen {
		c.names[inode] = name
	}
	var content io.Reader
	switch kind := f.Mode().Type(); {
	case kind == fs.ModeDir && seen:
		return fmt.Errorf("the folders %q and %q are one", first, name)
	case kind == fs.ModeDir:
		h.Typeflag = tar.TypeDir
	case kind == fs.ModeSymlink:
		h.Typeflag = tar.TypeSymlink
		h.Linkname, err = f.Readlink()
	case kind == fs.ModeNamedPipe:
		h.Typeflag = tar.TypeFifo
	case kind != 0:
		return nil // A pod has its own devices.
	case seen:
		h.Typeflag, h.Linkname = tar.TypeLink, first
	default:
		h.Typeflag, h.Size = tar.TypeReg, f.Size()
		content, err = f.Open()
		// The library walks a file's blocks from the first at each read.
		if h.Size > 1<<20 {
			content = bufio.NewReaderSize(content, 1<<20)
		}
	}
	if err != nil {
		return err
	}
	return c.layer.add(h, content)
}

// inodeOf reads two fields that the library does not export. Without them, /tmp would
// lose its sticky bit, and each of busybox's 400 names would become a copy.
func inodeOf(f squashfs.FileStat) (mode, number uint64) {
	header := reflect.ValueOf(f).Elem().FieldByName("inode").Elem().Elem().FieldByName("header").Elem()
	return header.FieldByName("mode").Uint(), header.FieldByName("index").Uint()
}
