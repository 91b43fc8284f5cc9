package snapshotpack

import (
	"archive/tar"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/snapshot"
)

// minHoles is how much must be holes for a file to be stored so. Any tar can
// extract the others.
const minHoles = 1 << 20

// extentsOf asks the file system where the first size bytes of f have data. One
// that does not know answers that all have.
func extentsOf(f *os.File, size int64) (extents []snapshot.Extent, data int64, _ error) {
	for offset := int64(0); offset < size; {
		start, err := f.Seek(offset, unix.SEEK_DATA)
		if err == nil {
			offset, err = f.Seek(start, unix.SEEK_HOLE)
		}
		if errors.Is(err, unix.ENXIO) || err == nil && start >= size {
			break
		} else if err != nil {
			return nil, 0, err
		}
		// A hole may have been punched there meanwhile.
		offset = min(max(offset, start+1), size)
		extents, data = append(extents, snapshot.Extent{Offset: start, Length: offset - start}), data+offset-start
	}
	return extents, data, nil
}

// packContent writes the entry of a regular file of h.Size bytes.
func packContent(out *tar.Writer, h *tar.Header, f *os.File) error {
	extents, sparse := []snapshot.Extent{{Length: h.Size}}, false
	if h.Size >= minHoles {
		found, data, err := extentsOf(f, h.Size)
		if err != nil {
			return err
		}
		if sparse = h.Size-data >= minHoles; sparse {
			h.PAXRecords[snapshot.SparseRecord] = strconv.FormatInt(h.Size, 10)
			extents, h.Size = found, data+snapshot.ExtentSize*int64(len(found))
		}
	}
	if err := out.WriteHeader(h); err != nil {
		return err
	}
	for _, e := range extents {
		if sparse {
			if err := binary.Write(out, binary.BigEndian, e); err != nil {
				return err
			}
		}
		// A file that shrinks meanwhile is filled up, and its volume gets a warning.
		if _, err := io.CopyN(out, io.MultiReader(io.NewSectionReader(f, e.Offset, e.Length), zeros{}), e.Length); err != nil {
			return err
		}
	}
	return nil
}

type zeros struct{}

func (zeros) Read(p []byte) (int, error) {
	clear(p)
	return len(p), nil
}
