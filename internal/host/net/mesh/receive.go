package mesh

import (
	"encoding/binary"
	"net"
	"net/netip"

	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/conn"
	"golang.zx2c4.com/wireguard/device"

	"kelp/internal/host/net/sock"
)

// receiver turns the socket's datagrams into WireGuard's messages.
type receiver struct {
	*bind
	envelope envelope
	buffer   [1 << 16]byte
	// rest is what remains of the last read: datagrams of segment bytes, all from
	// one sender.
	rest    []byte
	segment int
	sender  *endpoint
	way     *path
	// These are the batch that is being filled.
	messages [][]byte
	sizes    []int
	senders  []conn.Endpoint
}

func (r *receiver) receive(messages [][]byte, sizes []int, senders []conn.Endpoint) (count int, err error) {
	r.messages, r.sizes, r.senders = messages, sizes, senders
	if count, err = r.gather(len(messages)); err != nil {
		return 0, net.ErrClosed
	}
	return count, nil
}

// next is the reader's take. The size is that of the packet in a message.
func (r *receiver) next(i int) (size int, dry bool) {
	if len(r.rest) == 0 && !r.read() {
		return 0, true
	}
	datagram := r.rest[:min(r.segment, len(r.rest))]
	r.rest = r.rest[len(datagram):]
	if size = r.open(datagram, r.messages[i]); size == 0 {
		return 0, false
	}
	r.sizes[i], r.senders[i] = size, r.sender
	return max(size-device.MessageTransportSize, 1), false
}

// read reports whether the socket had anything.
func (r *receiver) read() bool {
	env := &r.envelope
	header := unix.Msghdr{Name: &env.name[0], Namelen: uint32(len(env.name)), Control: &env.control[0]}
	header.SetControllen(len(env.control))
	n, header, errno := r.call(unix.SYS_RECVMSG, header, iovec(r.buffer[:]))
	if errno != 0 {
		return false
	}
	source := env.name.Get()
	sender := endpoint{to: netip.AddrPortFrom(source.Addr().Unmap(), source.Port())}
	r.rest, r.segment = r.buffer[:n], n
	for control := env.control[:header.Controllen]; len(control) > 0; {
		h, value, rest, err := unix.ParseOneSocketControlMessage(control)
		if err != nil {
			break
		}
		if control = rest; h.Level == unix.SOL_UDP {
			r.segment = int(binary.NativeEndian.Uint32(value))
		} else {
			sender.from = sock.PacketInfo(&h, value).Unmap()
		}
	}
	if r.sender == nil || *r.sender != sender {
		r.sender = new(sender)
	}
	r.way = r.path(sender.to)
	return true
}

// open returns the size of the message that a datagram is or completes, if any.
func (r *receiver) open(datagram, message []byte) int {
	switch {
	case len(datagram) < probeHeaderSize:
	case datagram[0] < kindPiece:
		return copy(message, datagram)
	case r.way == nil:
	case datagram[0] == kindPiece:
		size, lost := r.way.assembly.add(datagram, message)
		if lost {
			report := lossReport(datagram)
			r.offer(report[:], *r.sender)
		}
		return size
	case datagram[0] == kindLoss && r.recent.take(datagram):
		r.way.toCut.Store(cutSegments)
	case datagram[0] == kindProbe:
		datagram[0] = kindEcho
		r.offer(datagram[:probeHeaderSize], *r.sender)
	case datagram[0] == kindEcho:
		r.way.echoed(datagram)
	}
	return 0
}
