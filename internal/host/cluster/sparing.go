package cluster

import (
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"kelp/internal/host/state"
)

const (
	// spareBytes is a little more than the room below which a node evicts its pods.
	spareBytes = 320 << 20
	// spareEvery is how many bytes are written between two checks.
	spareEvery = 16 << 20
)

// sparing returns a writer that fails before w fills the disk of the state folder.
func sparing(w io.Writer, home state.Home) io.Writer {
	var file, folder unix.Stat_t
	if f, ok := w.(*os.File); !ok || unix.Fstat(int(f.Fd()), &file) != nil || unix.Stat(string(home), &folder) != nil || file.Dev != folder.Dev {
		return w
	}
	return &sparingWriter{w: w, home: home}
}

type sparingWriter struct {
	w         io.Writer
	home      state.Home
	unchecked int
}

func (s *sparingWriter) Write(p []byte) (int, error) {
	if s.unchecked += len(p); s.unchecked >= spareEvery {
		s.unchecked = 0
		var disk unix.Statfs_t
		if unix.Statfs(string(s.home), &disk) == nil && disk.Blocks > 0 && disk.Bavail*uint64(disk.Frsize) < spareBytes {
			return 0, fmt.Errorf("it would fill the disk of %s, which the cluster needs; make room, or save to another disk", s.home)
		}
	}
	return s.w.Write(p)
}
