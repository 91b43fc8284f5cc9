// Package untrusted reads what a node wrote. The node's root has the user's
// own UID, so any of its files may be a link, a FIFO or endless, and any of its
// text may hold terminal escapes.
package untrusted

import (
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"
	"unicode"
)

// Open opens a regular file below root for reading.
func Open(root *os.Root, name string) (*os.File, error) {
	f, err := root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
	if err != nil {
		return nil, err
	}
	if info, err := f.Stat(); err != nil || !info.Mode().IsRegular() {
		f.Close()
		return nil, fmt.Errorf("%s is not a regular file", f.Name())
	}
	return f, nil
}

// ReadFile reads a regular file below root of at most limit bytes.
func ReadFile(root *os.Root, name string, limit int) ([]byte, error) {
	f, err := Open(root, name)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, int64(limit)+1))
	if err == nil && len(data) > limit {
		return nil, fmt.Errorf("%s is larger than %d bytes", f.Name(), limit)
	}
	return data, err
}

// Text makes s safe to print: control characters other than tab and newline
// are dropped.
func Text(s string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) && r != '\n' && r != '\t' {
			return -1
		}
		return r
	}, s)
}
