// Package shell is the protocol by which the host runs a command in the node. It
// passes only bytes, because anything in the node could read from or type into a
// terminal or file that the user passed in.
package shell

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"sync"

	"kelp/internal/sys/wire"
)

// Request opens a session.
type Request struct {
	Args []string `json:"args"`
	// Terminal, if set, asks for a pseudo-terminal.
	Terminal *Terminal `json:"terminal,omitempty"`
}

// Terminal describes the user's terminal.
type Terminal struct {
	Name string `json:"name,omitempty"`
	Rows uint16 `json:"rows"`
	Cols uint16 `json:"cols"`
}

// Kind is the first byte of a frame. Four bytes of length follow, then data.
type Kind byte

// The kinds of frame.
const (
	KindRequest Kind = iota + 1
	// KindStdin with no data ends the input.
	KindStdin
	KindResize
	KindStdout
	KindStderr
	KindExit
)

const maxFrame = 1 << 20

// Framer is one end of a session. Any goroutine may send; one may receive.
type Framer struct {
	conn io.ReadWriter
	mu   sync.Mutex
	buf  []byte
}

// NewFramer returns the end of a session on conn.
func NewFramer(conn io.ReadWriter) *Framer { return &Framer{conn: conn} }

// Send sends one frame.
func (f *Framer) Send(k Kind, data []byte) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if _, err := f.conn.Write(binary.BigEndian.AppendUint32([]byte{byte(k)}, uint32(len(data)))); err != nil || len(data) == 0 {
		return err
	}
	_, err := f.conn.Write(data)
	return err
}

// SendJSON sends v as one frame.
func (f *Framer) SendJSON(k Kind, v any) error {
	data, err := json.Marshal(v)
	if err != nil {
		return err
	}
	return f.Send(k, data)
}

// Forward sends all that r yields as frames of one kind. It fails only if r does.
func (f *Framer) Forward(k Kind, r io.Reader) error {
	buf := make([]byte, 64<<10)
	for {
		n, err := r.Read(buf)
		if n > 0 && f.Send(k, buf[:n]) != nil || err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
	}
}

// Receive returns the next frame, whose data is valid until the next call.
func (f *Framer) Receive() (Kind, []byte, error) {
	var header [5]byte
	if _, err := io.ReadFull(f.conn, header[:]); err != nil {
		return 0, nil, err
	}
	size := binary.BigEndian.Uint32(header[1:])
	if size > maxFrame {
		return 0, nil, fmt.Errorf("%w: the limit is %d bytes", wire.ErrTooLarge, maxFrame)
	}
	if int(size) > cap(f.buf) {
		f.buf = make([]byte, size)
	}
	_, err := io.ReadFull(f.conn, f.buf[:size])
	return Kind(header[0]), f.buf[:size], err
}
