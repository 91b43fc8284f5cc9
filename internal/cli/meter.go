package cli

import (
	"fmt"
	"io"
	"os"
	"sync/atomic"
)

// meter counts what has been read of an archive.
type meter struct {
	io.Reader
	// size is 0 for a pipe.
	size  int64
	read  atomic.Int64
	ended atomic.Bool
}

// sizeOf is 0 unless r is a regular file.
func sizeOf(r io.Reader) int64 {
	if f, ok := r.(*os.File); ok {
		if info, err := f.Stat(); err == nil && info.Mode().IsRegular() {
			return info.Size()
		}
	}
	return 0
}

func (m *meter) Read(p []byte) (int, error) {
	n, err := m.Reader.Read(p)
	m.read.Add(int64(n))
	m.ended.Store(err == io.EOF)
	return n, err
}

func (m *meter) String() string {
	switch read := float64(m.read.Load()) / 1e6; {
	case m.ended.Load():
		return fmt.Sprintf("unpacking %.0f MB", read)
	case m.size > 0:
		return fmt.Sprintf("%.0f of %.0f MB", read, float64(m.size)/1e6)
	default:
		return fmt.Sprintf("%.0f MB", read)
	}
}
