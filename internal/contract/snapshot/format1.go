package snapshot

import (
	"archive/tar"
	"cmp"
	"fmt"
	"io"
	"maps"
	"path"
	"strings"

	"kelp/internal/contract/nodefs"
	"kelp/internal/sys/subpath"
)

// Format1Folder is where a snapshot of format 1 has the volumes for which that format
// has no place: other nodes', and those in /var/log and /var/tmp. It is a path in the
// restored node, and has a folder for each node.
func (m Manifest) Format1Folder() string {
	return fmt.Sprintf("%s/saved-%s", nodefs.Var, m.Created.Format("20060102T150405Z"))
}

// format1 writes entries so that the first release can restore them, which is the way
// back from an upgrade.
type format1 struct {
	out      *tar.Writer
	manifest Manifest
	// begun has the folders that were made for files which have moved.
	begun map[string]bool
}

func (f *format1) add(node string, h *tar.Header, content io.Reader) error {
	if strings.HasPrefix(h.Name, ImagesPrefix) || node != "" && h.Name == ReportEntry {
		return nil
	}
	top := path.Join(f.manifest.Format1Folder(), cmp.Or(node, f.manifest.Node))[1:]
	plain := renamed(h, func(name string) string {
		if node != "" || subpath.Within("/"+name, nodefs.Var+"/log") || subpath.Within("/"+name, nodefs.Var+"/tmp") {
			return path.Join(top, name)
		}
		return name
	})
	if plain.Name != h.Name && !f.begun[top] {
		folders := []string{path.Dir(top), top}
		for _, passage := range Passages {
			folders = append(folders, top+passage)
		}
		if err := f.begin(folders); err != nil {
			return err
		}
	}
	plain.Size, plain.PAXRecords = fileSize(h), maps.Clone(h.PAXRecords)
	delete(plain.PAXRecords, SparseRecord)
	if err := f.out.WriteHeader(plain); err != nil {
		return err
	}
	var written int64
	write := func(run []byte, offset int64) error {
		for written < offset {
			n, err := f.out.Write(emptyRun[:min(offset-written, int64(len(emptyRun)))])
			if written += int64(n); err != nil {
				return err
			}
		}
		written += int64(len(run))
		_, err := f.out.Write(run)
		return err
	}
	if err := eachRun(h, content, write); err != nil {
		return err
	}
	return write(nil, plain.Size)
}

func (f *format1) begin(folders []string) error {
	for _, folder := range folders {
		if f.begun[folder] {
			continue
		}
		f.begun[folder] = true
		if err := f.out.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: folder, Mode: 0o755, ModTime: f.manifest.Created}); err != nil {
			return err
		}
	}
	return nil
}
