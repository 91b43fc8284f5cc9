// Package bounded reads a stream from a node that may send too much, or too slowly.
package bounded

import (
	"fmt"
	"io"
	"time"
)

// Limits are those of one stream.
type Limits struct {
	Bytes int64
	// The sender may fall behind BytesPerSecond by Silence. Only the time that a
	// read waits counts.
	Silence        time.Duration
	BytesPerSecond int64
}

// Reader returns a reader that fails past the limits. It closes r to end a read that waits.
func (l Limits) Reader(r io.ReadCloser) io.Reader { return &reader{limits: l, r: r, credit: l.Silence} }

type reader struct {
	limits Limits
	r      io.ReadCloser
	read   int64
	credit time.Duration
}

func (b *reader) Read(p []byte) (int, error) {
	began := time.Now()
	timer := time.AfterFunc(b.credit, func() { b.r.Close() })
	n, err := b.r.Read(p)
	if !timer.Stop() {
		return 0, fmt.Errorf("it has sent less than %d KiB a second for more than %s", b.limits.BytesPerSecond>>10, b.limits.Silence)
	}
	earned := time.Duration(n) * time.Second / time.Duration(b.limits.BytesPerSecond)
	b.credit = min(b.credit-time.Since(began)+earned, b.limits.Silence)
	if b.read += int64(n); b.read > b.limits.Bytes {
		return 0, fmt.Errorf("it has sent more than the limit of %d GiB", b.limits.Bytes>>30)
	}
	return n, err
}
