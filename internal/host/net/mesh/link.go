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

// link is the node's side of WireGuard: a tun.Device.
type link struct {
	socket
	// header is that of the last packet read.
	header frameHeader
	own    []netip.Prefix
	// segmentFrom is the largest TCP packet for the way back to a source.
	segmentFrom func(netip.Addr) int
}

func newLink(fd int, spec transit.Spec, segmentFrom func(netip.Addr) int) (*link, error) {
	s, err := newSocket(fd)
	return &link{socket: s, own: rangesOf(spec, spec.Index), segmentFrom: segmentFrom}, err
}

func (l *link) Read(bufs [][]byte, sizes []int, offset int) (int, error) {
	return l.gather(len(bufs), func(i int) (got, dry bool) {
		var h unix.Msghdr
		b := bufs[i][offset:][:transit.MeshMTU]
		n, errno := l.call(unix.SYS_RECVMSG, &h, iovec(l.header[:]), iovec(b))
		if errno != 0 {
			// These two mean that the node has turned another offload on, or the link off.
			return false, errno != unix.EINVAL && errno != unix.ENETDOWN
		}
		sizes[i] = n - len(l.header)
		return h.Flags&unix.MSG_TRUNC == 0 && sizes[i] > 0 && packet.Pack(b[:sizes[i]], l.header.offload()), false
	})
}

func (l *link) Write(bufs [][]byte, offset int) (int, error) {
	for _, b := range bufs {
		b = b[offset:]
		// WireGuard checks only sources. No peer may use this host as a way out.
		dst := packet.Destination(b)
		if !slices.ContainsFunc(l.own, func(p netip.Prefix) bool { return p.Contains(dst) }) {
			continue
		}
		header := headerFor(packet.Unpack(b, l.segmentFrom), dst.Is6())
		// What the node does not take is lost, as on any link.
		_ = l.send(&unix.Msghdr{}, iovec(header[:]), iovec(b))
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
