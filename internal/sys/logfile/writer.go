// Package logfile writes and reads the components' logs. Each component has
// NAME.log and, once that has filled, the one before it as NAME.log.1.
package logfile

import (
	"bytes"
	"os"
	"path/filepath"
	"sync"
)

// maxSize is the size at which a log is rotated.
const maxSize = 8 << 20

func current(name string) string  { return name + ".log" }
func previous(name string) string { return name + ".log.1" }

// Writer appends to one component's log.
type Writer struct {
	dir, name string
	limit     int64

	mu   sync.Mutex
	file *os.File
	size int64
}

// NewWriter returns the writer of the named log in dir.
func NewWriter(dir, name string) *Writer {
	return &Writer{dir: dir, name: name, limit: maxSize}
}

// Write never fails: a full disk must not stop a component, so what cannot be
// written is dropped and the next write tries again.
func (w *Writer) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	rest := p
	if w.open() && w.size+int64(len(p)) > w.limit {
		// End the old file with a whole line where there is one.
		end := bytes.LastIndexByte(p, '\n') + 1
		if end > 0 || w.size > 2*w.limit {
			w.append(p[:end])
			w.rotate()
			rest = p[end:]
		}
	}
	if w.open() {
		w.append(rest)
	}
	return len(p), nil
}

// Close closes the file; a later Write opens it again.
func (w *Writer) Close() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	file := w.file
	w.file = nil
	if file == nil {
		return nil
	}
	return file.Close()
}

func (w *Writer) open() bool {
	if w.file != nil {
		return true
	}
	f, err := os.OpenFile(filepath.Join(w.dir, current(w.name)), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return false
	}
	w.file, w.size = f, 0
	if info, err := f.Stat(); err == nil {
		w.size = info.Size()
	}
	return true
}

func (w *Writer) append(p []byte) {
	n, _ := w.file.Write(p)
	w.size += int64(n)
}

func (w *Writer) rotate() {
	w.file.Close()
	w.file = nil
	_ = os.Rename(filepath.Join(w.dir, current(w.name)), filepath.Join(w.dir, previous(w.name)))
}
