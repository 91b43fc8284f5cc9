package direct

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Label is what a direct socket carries with it, so that nobody has to keep a list of them.
// It is stored as the socket's keys for Fast Open, which only a listener uses. Its holder
// can change it, and misleads only itself.
type Label struct {
	Kind Kind
	// LocalPort and Peer are as the pod's program sees them.
	LocalPort uint16
	Peer      netip.AddrPort
}

// encodedLabel has the size of two keys.
type encodedLabel struct {
	Magic               [8]byte
	Kind                Kind
	Bits                uint16
	LocalPort, PeerPort uint16
	Peer                [16]byte
}

var magic = [8]byte([]byte("kelp:tcp"))

// Put labels a socket.
func (l Label) Put(fd int) error {
	peer := l.Peer.Addr()
	data, err := binary.Append(nil, binary.BigEndian, encodedLabel{magic, l.Kind, uint16(peer.BitLen()), l.LocalPort, l.Peer.Port(), peer.As16()})
	if err == nil {
		err = unix.SetsockoptString(fd, unix.SOL_TCP, unix.TCP_FASTOPEN_KEY, string(data))
	}
	if err != nil {
		return fmt.Errorf("label a socket: %w", err)
	}
	return nil
}

// LabelOf reports whether a descriptor is a direct socket.
func LabelOf(fd int) (_ Label, ok bool) {
	var e encodedLabel
	data := Option(fd, unix.SOL_TCP, unix.TCP_FASTOPEN_KEY, int(unsafe.Sizeof(e)))
	if !bytes.HasPrefix(data, magic[:]) {
		return Label{}, false
	}
	_, err := binary.Decode(data, binary.BigEndian, &e)
	peer := netip.AddrFrom16(e.Peer)
	if e.Bits == 32 {
		peer = peer.Unmap()
	}
	return Label{e.Kind, e.LocalPort, netip.AddrPortFrom(peer, e.PeerPort)}, err == nil
}
