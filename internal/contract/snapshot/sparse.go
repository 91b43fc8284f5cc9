package snapshot

import (
	"archive/tar"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"strconv"
	"sync"
)

// SparseRecord is the PAX record with the size of a file that is stored without
// its holes. The entry's content is then a row of extents, each before its bytes.
// Go's tar cannot write GNU's sparse files, and reads their holes byte by byte.
const SparseRecord = "KELP.sparse.size"

// Extent is a part of a file that has data. It is stored big-endian.
type Extent struct{ Offset, Length int64 }

// ExtentSize is the size of a stored Extent.
const ExtentSize = 16

// fileSize is the size of the file that an entry holds, and negative if its
// record is not a size.
func fileSize(h *tar.Header) int64 {
	text, sparse := h.PAXRecords[SparseRecord]
	if !sparse {
		return h.Size
	}
	size, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		return -1
	}
	return size
}

// runTaker takes a piece of a file.
type runTaker func(run []byte, offset int64) error

// eachRun passes on an entry's file in pieces, but for those that are all zeros.
func eachRun(h *tar.Header, content io.Reader, take runTaker) error {
	if _, sparse := h.PAXRecords[SparseRecord]; !sparse {
		return eachRunFrom(0, content, take)
	}
	size := fileSize(h)
	for end, left := int64(0), h.Size; left > 0; {
		var e Extent
		if left -= ExtentSize; left >= 0 {
			if err := binary.Read(content, binary.BigEndian, &e); err != nil {
				return err
			}
		}
		if e.Offset < end || e.Offset > size || e.Length <= 0 || e.Length > min(left, size-e.Offset) {
			return fmt.Errorf("the entry %.200q has data that does not fit in its file", h.Name)
		}
		if err := eachRunFrom(e.Offset, io.LimitReader(content, e.Length), take); err != nil {
			return err
		}
		end, left = e.Offset+e.Length, left-e.Length
	}
	return nil
}

const blockSize = 4096

type runBuffer [16 * blockSize]byte

var (
	runBuffers = sync.Pool{New: func() any { return new(runBuffer) }}
	emptyRun   runBuffer
)

func eachRunFrom(offset int64, content io.Reader, take runTaker) error {
	buf := runBuffers.Get().(*runBuffer)
	defer runBuffers.Put(buf)
	for {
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
