// Package shell runs a command in the node for a user on the host. Only bytes
// cross between them: a terminal or file of the user's, once inside, could be
// read or typed into by anything in the node.
package shell

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"sync"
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

// kind is the first byte of a frame. Four bytes of length follow, then data.
type kind byte

const (
	kindRequest kind = iota + 1
	// kindStdin with no data ends the input.
	kindStdin
	kindResize
	kindStdout
	kindStderr
	kindExit
)

const maxFrame = 1 << 20

// framer is one end of a session. Any goroutine may send; one may receive.
type framer struct {
	conn io.ReadWriter
	mu   sync.Mutex
	buf  []byte
}

func (f *framer) send(k kind, data []byte) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if _, err := f.conn.Write(binary.BigEndian.AppendUint32([]byte{byte(k)}, uint32(len(data)))); err != nil || len(data) == 0 {
		return err
	}
	_, err := f.conn.Write(data)
	return err
}

func (f *framer) sendJSON(k kind, v any) error {
	data, err := json.Marshal(v)
	if err != nil {
		return err
	}
	return f.send(k, data)
}

// forward sends all that r yields as frames of one kind. It fails only if r does.
func (f *framer) forward(k kind, r io.Reader) error {
	buf := make([]byte, 64<<10)
	for {
		n, err := r.Read(buf)
		if n > 0 && f.send(k, buf[:n]) != nil || err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
	}
}

// receive returns the next frame, whose data is valid until the next call.
func (f *framer) receive() (kind, []byte, error) {
	var header [5]byte
	if _, err := io.ReadFull(f.conn, header[:]); err != nil {
		return 0, nil, err
	}
	size := binary.BigEndian.Uint32(header[1:])
	if size > maxFrame {
		return 0, nil, fmt.Errorf("a frame of %d bytes is over the limit of %d", size, maxFrame)
	}
	if int(size) > cap(f.buf) {
		f.buf = make([]byte, size)
	}
	_, err := io.ReadFull(f.conn, f.buf[:size])
	return kind(header[0]), f.buf[:size], err
}
