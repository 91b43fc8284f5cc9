package ports

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
)

// Limits of one message, which is a line of JSON.
const (
	MaxMessage = 4 << 20
	// maxValues keeps a short line such as [{},{},…] from decoding into a large
	// value.
	maxValues = 1 << 17
)

// ErrTooLarge reports a message past the limits.
var ErrTooLarge = fmt.Errorf("the message is over %d bytes or %d values", MaxMessage, maxValues)

// Request is the whole set of listeners that the node wants. Where two ask for
// one port, the one that is open keeps it, or else the earlier gets it.
type Request struct {
	Listeners []Listener `json:"listeners"`
}

// Report has a result for each listener of the latest request, in its order.
type Report struct {
	Results []Result `json:"results"`
}

// Write sends one message.
func Write[M Request | Report](w io.Writer, message M) error {
	line, err := json.Marshal(message)
	if err != nil {
		return err
	}
	_, err = w.Write(append(line, '\n'))
	return err
}

// Reader reads messages of one kind.
type Reader[M Request | Report] struct{ lines *bufio.Scanner }

// NewReader reads messages from r.
func NewReader[M Request | Report](r io.Reader) *Reader[M] {
	lines := bufio.NewScanner(r)
	lines.Buffer(nil, MaxMessage)
	return &Reader[M]{lines}
}

// Read returns the next message, or io.EOF.
func (r *Reader[M]) Read() (M, error) {
	var message M
	if !r.lines.Scan() {
		switch err := r.lines.Err(); {
		case err == nil:
			return message, io.EOF
		case errors.Is(err, bufio.ErrTooLong):
			return message, ErrTooLarge
		default:
			return message, err
		}
	}
	values := 0
	for _, b := range r.lines.Bytes() {
		if b == ',' || b == '{' {
			values++
		}
	}
	if values > maxValues {
		return message, ErrTooLarge
	}
	err := json.Unmarshal(r.lines.Bytes(), &message)
	return message, err
}
