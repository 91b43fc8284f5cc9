// Package wire frames the messages between kelp's own processes. A message is
// one JSON value on a line. Each kind of message has a Format, which states its
// type and its limits, so that a reader need not trust the sender.
package wire

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
)

// ErrTooLarge reports a message that is past a limit.
var ErrTooLarge = errors.New("the message is too large")

// Format is one kind of message. The reader enforces its limits.
type Format[T any] struct {
	MaxBytes int
	// MaxValues, if set, keeps a short message such as [{},{},…] from decoding
	// into a large value. Each comma and opening brace counts as one.
	MaxValues int
}

// Marshal returns a message without the end of its line, which a reader does not need.
func (Format[T]) Marshal(message T) ([]byte, error) { return json.Marshal(message) }

// Write sends a message in one write.
func (f Format[T]) Write(w io.Writer, message T) error {
	line, err := f.Marshal(message)
	if err == nil {
		_, err = w.Write(append(line, '\n'))
	}
	return err
}

// Read reads one message. It may read past its end, so the sender must send no
// more until it has been answered. For a series of messages, use NewReader.
func (f Format[T]) Read(r io.Reader) (T, error) { return f.NewReader(r).Read() }

// Receive is Read that gives up when ctx ends. It closes conn.
func (f Format[T]) Receive(ctx context.Context, conn io.ReadCloser) (T, error) {
	return until(ctx, conn, func() (T, error) { return f.Read(conn) })
}

// until runs talk, and interrupts it by closing conn if ctx ends first.
func until[T any](ctx context.Context, conn io.Closer, talk func() (T, error)) (T, error) {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	message, err := talk()
	if err != nil && ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return message, err
}

// Reader reads a series of messages of one kind.
type Reader[T any] struct {
	format  Format[T]
	source  *window
	decoder *json.Decoder
}

// NewReader reads messages from r.
func (f Format[T]) NewReader(r io.Reader) *Reader[T] {
	source := &window{r: r}
	return &Reader[T]{f, source, json.NewDecoder(source)}
}

// Read returns the next message, or io.EOF after the last. A message that was
// cut short is io.ErrUnexpectedEOF.
func (r *Reader[T]) Read() (message T, _ error) {
	// The two more bytes are the ends of the last line and of this one.
	r.source.end = r.decoder.InputOffset() + int64(r.format.MaxBytes) + 2
	var raw json.RawMessage
	switch err := r.decoder.Decode(&raw); {
	case errors.Is(err, ErrTooLarge) || len(raw) > r.format.MaxBytes:
		return message, fmt.Errorf("%w: the limit is %d bytes", ErrTooLarge, r.format.MaxBytes)
	case err != nil:
		return message, err
	case r.format.MaxValues > 0 && bytes.Count(raw, []byte(","))+bytes.Count(raw, []byte("{")) > r.format.MaxValues:
		return message, fmt.Errorf("%w: the limit is %d values", ErrTooLarge, r.format.MaxValues)
	}
	err := json.Unmarshal(raw, &message)
	return message, err
}

// window reads no further than an offset in its stream.
type window struct {
	r           io.Reader
	offset, end int64
}

func (w *window) Read(p []byte) (int, error) {
	if w.offset >= w.end {
		return 0, ErrTooLarge
	}
	n, err := w.r.Read(p[:min(int64(len(p)), w.end-w.offset)])
	w.offset += int64(n)
	return n, err
}
