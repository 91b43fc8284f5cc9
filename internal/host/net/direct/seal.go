package direct

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"slices"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/direct"
)

// Seal is a way to make an open connection of the host's safe in any hands. The holder
// of a plain TCP socket can disconnect it, and then connect it to anything, or listen.
type Seal string

// The seals.
const (
	// Filter takes only the peer's packets, and none that is part of a handshake. Nobody can
	// remove it. Since mid-2026, Linux lets only the host's root filter a TCP socket.
	Filter Seal = "filter"
	// TLSLayer is the kernel's layer for TLS. It passes bytes unchanged until it is given keys,
	// cannot be removed, and refuses to disconnect.
	TLSLayer Seal = "tls"
	// Unsealed leaves the socket as it is.
	Unsealed Seal = "unsealed"
)

// BestSeal returns the first seal that this kernel gives the caller, or Unsealed.
func BestSeal() Seal {
	for _, s := range []Seal{TLSLayer, Filter} {
		if s.try() == nil {
			return s
		}
	}
	return Unsealed
}

// try seals a connection on loopback.
func (s Seal) try() error {
	l, err := net.Listen("tcp4", "127.0.0.1:0")
	if err != nil {
		return err
	}
	defer l.Close()
	conn, err := net.DialTCP("tcp4", nil, l.Addr().(*net.TCPAddr))
	if err != nil {
		return err
	}
	defer conn.Close()
	return withFD(conn, func(fd int) error {
		err := s.apply(fd, direct.FlowOf(fd))
		if err == nil && s == TLSLayer && direct.Disconnect(fd) == nil {
			return errors.New("this kernel's TLS layer lets a socket disconnect")
		}
		return err
	})
}

// apply seals a socket whose connection is actual.
func (s Seal) apply(fd int, actual direct.Flow) (err error) {
	switch s {
	case Filter:
		program := onlyFrom(actual.Unmap())
		if err = unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]}); err == nil {
			err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_LOCK_FILTER, 1)
		}
	case TLSLayer:
		err = unix.SetsockoptString(fd, unix.SOL_TCP, unix.TCP_ULP, "tls")
	case Unsealed:
	default:
		err = errors.ErrUnsupported
	}
	if err != nil {
		return fmt.Errorf("seal a socket: %w", err)
	}
	return nil
}

const (
	loadWord    = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS
	loadByte    = unix.BPF_LD | unix.BPF_B | unix.BPF_ABS
	jumpIfEqual = unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K
	jumpIfSet   = unix.BPF_JMP | unix.BPF_JSET | unix.BPF_K
	verdict     = unix.BPF_RET | unix.BPF_K
)

// onlyFrom is a filter for TCP, which it sees from the TCP header on.
func onlyFrom(f direct.Flow) []unix.SockFilter {
	const flagsOffset, syn, networkHeader = 13, 0x02, 1<<32 - 0x100000
	drop := unix.SockFilter{Code: verdict}
	require := func(offset, value uint32) []unix.SockFilter {
		return []unix.SockFilter{{Code: loadWord, K: offset}, {Code: jumpIfEqual, K: value, Jt: 1}, drop}
	}
	program := slices.Concat([]unix.SockFilter{{Code: loadByte, K: flagsOffset}, {Code: jumpIfSet, K: syn, Jf: 1}, drop},
		require(0, uint32(f.Peer.Port())<<16|uint32(f.Local.Port())))
	source := uint32(networkHeader + 12)
	if f.Peer.Addr().Is6() {
		source = networkHeader + 8
	}
	for word := range slices.Chunk(f.Peer.Addr().AsSlice(), 4) {
		program, source = append(program, require(source, binary.BigEndian.Uint32(word))...), source+4
	}
	return append(program, unix.SockFilter{Code: verdict, K: ^uint32(0)})
}
