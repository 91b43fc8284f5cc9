package mesh

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"slices"

	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/tun"

	"kelp/internal/contract/nodefs"
	"kelp/internal/host/net/packet"
	"kelp/internal/host/net/sock"
	"kelp/internal/host/net/transit"
)

const (
	// Each packet follows a virtio_net_hdr and an Ethernet header.
	virtioSize   = 10
	ethernetSize = 14
)

type frameHeader [virtioSize + ethernetSize]byte

// OpenLink opens a packet socket on a link of the calling thread's namespace.
func OpenLink(index int) (*os.File, error) {
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("open a packet socket", err)
	}
	for _, set := range append([]sock.Option{sock.Int(unix.SOL_PACKET, unix.PACKET_VNET_HDR, 1)}, buffers...) {
		err = errors.Join(err, set(fd, false))
	}
	all := binary.NativeEndian.Uint16([]byte{0, unix.ETH_P_ALL})
	if err := errors.Join(err, unix.Bind(fd, &unix.SockaddrLinklayer{Ifindex: index, Protocol: all})); err != nil {
		unix.Close(fd)
		return nil, err
	}
	return os.NewFile(uintptr(fd), "link"), nil
}

// ways says what the paths to other nodes ask of the packets, by a pod's or a node's address.
type ways interface {
	// segmentFrom is the largest TCP packet for the way back to a source.
	segmentFrom(netip.Addr) int
	// cuts reports whether a burst is to be sent as its segments.
	cuts(to netip.Addr, segments int) bool
}

// link is the node's side of WireGuard: a tun.Device.
type link struct {
	*reader
	ways ways
	own  []netip.Prefix
	// receiving is the backlog that ends here.
	receiving *backlog

	// These are the batch that is being filled.
	bufs   [][]byte
	sizes  []int
	offset int
	// burst is being cut, and cut of its segments have been taken.
	burst         []byte
	cut, segments int
}

func newLink(s socket, c *cores, lookout *lookout, spec transit.Spec, ways ways) (*link, error) {
	r, err := newReader(s, &c.out, lookout)
	if err != nil {
		return nil, err
	}
	l := &link{reader: r, ways: ways, own: rangesOf(spec, spec.Index), receiving: &c.in}
	r.take = l.next
	return l, nil
}

func (l *link) Read(bufs [][]byte, sizes []int, offset int) (int, error) {
	l.bufs, l.sizes, l.offset = bufs, sizes, offset
	return l.gather(len(bufs))
}

// next is the reader's take.
func (l *link) next(i int) (size int, dry bool) {
	b := l.bufs[i][l.offset:][:transit.MeshMTU]
	if l.cut == l.segments {
		if size, dry = l.read(b); size == 0 {
			return 0, dry
		}
		segments := packet.Segments(b[:size])
		if segments == 1 || !l.ways.cuts(packet.Destination(b), segments) {
			l.sizes[i] = size
			return size, false
		}
		l.burst, l.cut, l.segments = append(l.burst[:0], b[:size]...), 0, segments
		l.limit = len(l.bufs) // The segments go together.
	}
	l.sizes[i] = len(packet.AppendSegment(b[:0], l.burst, l.cut))
	l.cut++
	return l.sizes[i], false
}

func (l *link) read(b []byte) (size int, dry bool) {
	var header frameHeader
	n, h, errno := l.call(unix.SYS_RECVMSG, unix.Msghdr{}, iovec(header[:]), iovec(b))
	if errno != 0 {
		// These two mean that the node has turned another offload on, or the link off.
		return 0, errno != unix.EINVAL && errno != unix.ENETDOWN
	}
	if size = n - len(header); h.Flags&unix.MSG_TRUNC != 0 || size <= 0 || !packet.Pack(b[:size], header.offload()) {
		return 0, false
	}
	return size, false
}

func (l *link) Write(bufs [][]byte, offset int) (int, error) {
	total := 0
	for _, b := range bufs {
		total += weight(len(b) - offset)
	}
	defer l.receiving.done(total)
	for i := 0; i < len(bufs); {
		b := bufs[i][offset:]
		// Segments that were sent singly cross the node as one burst again.
		for i++; i < len(bufs); i++ {
			var joined bool
			if b, joined = packet.Join(b, bufs[i][offset:], transit.MeshMTU); !joined {
				break
			}
		}
		// WireGuard checks only sources. No peer may use this host as a way out.
		dst := packet.Destination(b)
		if !slices.ContainsFunc(l.own, func(p netip.Prefix) bool { return p.Contains(dst) }) {
			continue
		}
		header := headerFor(packet.Unpack(b, l.ways.segmentFrom), dst.Is6())
		// What the node does not take is lost, as on any link.
		_ = l.send(unix.Msghdr{}, iovec(header[:]), iovec(b))
	}
	return len(bufs), nil
}

func (h *frameHeader) offload() packet.Offload {
	field := func(at int) int { return int(binary.NativeEndian.Uint16(h[at:])) }
	return packet.Offload{Partial: h[0]&unix.VIRTIO_NET_HDR_F_NEEDS_CSUM != 0, Segment: field(4), Start: field(6) - ethernetSize, Field: field(8)}
}

func headerFor(o packet.Offload, v6 bool) (h frameHeader) {
	protocol, burst := uint16(unix.ETH_P_IP), byte(unix.VIRTIO_NET_HDR_GSO_TCPV4)
	if v6 {
		protocol, burst = unix.ETH_P_IPV6, unix.VIRTIO_NET_HDR_GSO_TCPV6
	}
	if o.Partial {
		h[0] = unix.VIRTIO_NET_HDR_F_NEEDS_CSUM
		for i, value := range [...]int{ethernetSize + o.Headers, o.Segment, ethernetSize + o.Start, o.Field} {
			binary.NativeEndian.PutUint16(h[2+2*i:], uint16(value))
		}
	}
	if o.Segment != 0 {
		h[1] = burst
	}
	copy(h[virtioSize:], transit.MeshMAC)
	binary.BigEndian.PutUint16(h[len(h)-2:], protocol)
	return h
}

func (l *link) File() *os.File         { return l.file }
func (l *link) Close() error           { return l.file.Close() }
func (*link) MTU() (int, error)        { return transit.MeshMTU, nil }
func (*link) Name() (string, error)    { return nodefs.MeshLink, nil }
func (*link) Events() <-chan tun.Event { return nil }
func (*link) BatchSize() int           { return batchSize }
