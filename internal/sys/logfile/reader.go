package logfile

import (
	"bufio"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"kelp/internal/sys/untrusted"
)

const (
	// maxLine is where a reader cuts a line in two.
	maxLine = 64 << 10
	// followEvery is a poll, since inotify is scarce and blind on network homes.
	followEvery = 200 * time.Millisecond
)

// Reader reads one component's log, across rotations.
type Reader struct {
	root    *os.Root
	dir     string
	name    string
	file    *os.File
	lines   *bufio.Reader
	partial []byte
}

// NewReader reads the named log in the folder dir below root.
func NewReader(root *os.Root, dir, name string) *Reader {
	return &Reader{root: root, dir: dir, name: name}
}

// Close releases the open file.
func (r *Reader) Close() {
	if r.file != nil {
		r.file.Close()
	}
}

// ReadAll passes each line written so far to emit, made safe to print.
func (r *Reader) ReadAll(emit func(line string)) error {
	for _, name := range []string{previous(r.name), current(r.name)} {
		if err := r.switchTo(name); err != nil {
			return err
		}
		if err := r.drain(emit); err != nil {
			return err
		}
	}
	return nil
}

// Follow passes on the lines written after ReadAll, until ctx ends.
func (r *Reader) Follow(ctx context.Context, emit func(line string)) error {
	tick := time.NewTicker(followEvery)
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-tick.C:
		}
		rotated := r.rotated()
		if err := r.drain(emit); err != nil {
			return err
		}
		if rotated {
			if err := r.switchTo(current(r.name)); err != nil {
				return err
			}
		}
	}
}

func (r *Reader) rotated() bool {
	if r.file == nil {
		return true
	}
	open, err1 := r.file.Stat()
	named, err2 := r.root.Stat(filepath.Join(r.dir, current(r.name)))
	return err1 == nil && err2 == nil && !os.SameFile(open, named)
}

func (r *Reader) switchTo(name string) error {
	f, err := untrusted.Open(r.root, filepath.Join(r.dir, name))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	r.Close()
	r.file, r.lines = f, bufio.NewReader(f)
	return nil
}

func (r *Reader) drain(emit func(string)) error {
	for r.file != nil {
		chunk, err := r.lines.ReadSlice('\n')
		r.partial = append(r.partial, chunk...)
		if err == nil {
			r.partial = r.partial[:len(r.partial)-1]
		}
		if err == nil || len(r.partial) >= maxLine {
			emit(untrusted.Text(string(r.partial)))
			r.partial = r.partial[:0]
		}
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil && !errors.Is(err, bufio.ErrBufferFull) {
			return err
		}
	}
	return nil
}
