package mesh

import (
	"encoding/binary"
	"sync"

	"golang.zx2c4.com/wireguard/device"
)

// The first byte of a datagram that is not one of WireGuard's four messages.
const (
	kindPiece = 0x80 + iota
	kindProbe
	kindEcho
	kindLoss
)

// pieceHeaderSize covers the kind, the piece's number, two spare bytes, the
// piece's offset, the message's size, and the message's ID: the end of its
// authentication tag, which nobody off the path can guess.
const pieceHeaderSize = 16

var le = binary.LittleEndian

// pieceHeader describes the piece with this number, of pieces that hold size
// bytes each.
func pieceHeader(message []byte, number, size int) (h [pieceHeaderSize]byte) {
	h[0], h[1] = kindPiece, byte(number)
	le.PutUint16(h[4:], uint16(number*size))
	le.PutUint16(h[6:], uint16(len(message)))
	copy(h[8:], messageID(message))
	return h
}

func messageID(message []byte) []byte { return message[len(message)-8:] }

type messageBuffer [device.MaxMessageSize]byte

var spareBuffers = sync.Pool{New: func() any { return new(messageBuffer) }}

// assembly joins the pieces from one sender, of a few messages at a time. It
// need not be right: WireGuard refuses a message that is not.
type assembly struct {
	partial [4]partial
	next    int
	// latest is the message that began last.
	latest *partial
}

type partial struct {
	id            uint64
	size, missing int
	seen          [256]bool
	buffer        *messageBuffer
	// reported is set once one of its pieces has shown a loss.
	reported bool
}

// add takes a piece. If that completes a message, it copies the message to whole
// and returns its size. lost says, once for a message, that an earlier piece has not come.
func (a *assembly) add(piece, whole []byte) (_ int, lost bool) {
	if len(piece) <= pieceHeaderSize {
		return 0, false
	}
	number, offset, size, data := piece[1], int(le.Uint16(piece[4:])), int(le.Uint16(piece[6:])), piece[pieceHeaderSize:]
	if offset+len(data) > size {
		return 0, false
	}
	before := a.latest
	p := a.find(le.Uint64(piece[8:]), size)
	if p.seen[number] {
		return 0, false
	}
	unfinished := before != nil && before != a.latest && before.buffer != nil
	if !p.reported && (unfinished || offset > size-p.missing) {
		p.reported, lost = true, true
	}
	p.seen[number] = true
	if p.missing -= copy(p.buffer[offset:], data); p.missing > 0 {
		return 0, lost
	}
	size = copy(whole, p.buffer[:size])
	spareBuffers.Put(p.buffer)
	p.buffer = nil
	return size, lost
}

// find gives up the oldest message if it must begin another.
func (a *assembly) find(id uint64, size int) *partial {
	for i := range a.partial {
		if p := &a.partial[i]; p.buffer != nil && p.id == id && p.size == size {
			return p
		}
	}
	p := &a.partial[a.next]
	a.latest, a.next = p, (a.next+1)%len(a.partial)
	if *p = (partial{id: id, size: size, missing: size, buffer: p.buffer}); p.buffer == nil {
		p.buffer = spareBuffers.Get().(*messageBuffer)
	}
	return p
}
