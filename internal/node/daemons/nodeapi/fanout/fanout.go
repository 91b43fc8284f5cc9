// Package fanout gives one stream to several readers at once. It holds one
// block of the stream at a time, so the slowest reader sets the pace.
package fanout

import (
	"context"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"
)

const blockSize = 256 << 10

// A Reader takes as much of the stream as it wants, and must return when its
// context ends.
type Reader func(context.Context, io.Reader)

// Run calls the readers side by side, and returns when all have. A reader that
// returns early does not disturb the others. One that leaves a block unread for
// longer than patience has its context ended, and is left behind.
func Run(ctx context.Context, source io.Reader, patience time.Duration, readers []Reader) {
	var running sync.WaitGroup
	var branches []*branch
	for _, read := range readers {
		ctx, cancel := context.WithCancelCause(ctx)
		r, w := io.Pipe()
		context.AfterFunc(ctx, func() { w.CloseWithError(context.Cause(ctx)) })
		branches = append(branches, &branch{pipe: w, cancel: cancel})
		running.Go(func() {
			defer cancel(nil)
			read(ctx, r)
		})
	}
	// Not waited for: the source may be a pipe that never ends.
	go feed(source, patience, branches)
	running.Wait()
}

type branch struct {
	pipe   *io.PipeWriter
	cancel context.CancelCauseFunc
	gone   bool
}

func feed(source io.Reader, patience time.Duration, branches []*branch) {
	block := make([]byte, blockSize)
	for len(branches) > 0 {
		n, err := source.Read(block)
		if n > 0 {
			var writes sync.WaitGroup
			for _, b := range branches {
				writes.Go(func() { b.write(block[:n], patience) })
			}
			writes.Wait()
			branches = slices.DeleteFunc(branches, func(b *branch) bool { return b.gone })
		}
		if err != nil {
			for _, b := range branches {
				b.pipe.CloseWithError(err)
			}
			return
		}
	}
}

func (b *branch) write(block []byte, patience time.Duration) {
	stalled := time.AfterFunc(patience, func() { b.cancel(fmt.Errorf("it took no data for %v", patience)) })
	defer stalled.Stop()
	_, err := b.pipe.Write(block)
	b.gone = err != nil
}
