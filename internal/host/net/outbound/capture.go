package outbound

import (
	"encoding/binary"
	"errors"
	"fmt"
	"sync/atomic"
	"unsafe"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"kelp/internal/host/net/transit"
)

// The ring holds a burst of SYNs that a socket's buffer, which only an admin
// can raise, would drop.
const (
	ringFrames = 4096
	frameSize  = 256
	blockSize  = 1 << 16
)

// capture sees each opening SYN from the node, before the gateway drops it.
type capture struct {
	fd   int
	ring []byte
	next int
}

// synFilter passes the headers of TCP segments with SYN and without ACK.
var synFilter = []bpf.Instruction{
	bpf.LoadExtension{Num: bpf.ExtProto},
	bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.ETH_P_IP, SkipFalse: 5},
	bpf.LoadAbsolute{Off: 9, Size: 1},
	bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.IPPROTO_TCP, SkipFalse: 10},
	bpf.LoadMemShift{Off: 0},
	bpf.LoadIndirect{Off: 13, Size: 1},
	bpf.Jump{Skip: 4},
	bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.ETH_P_IPV6, SkipFalse: 6},
	bpf.LoadAbsolute{Off: 6, Size: 1},
	bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.IPPROTO_TCP, SkipFalse: 4},
	bpf.LoadAbsolute{Off: 40 + 13, Size: 1},
	bpf.ALUOpConstant{Op: bpf.ALUOpAnd, Val: 0x12},
	bpf.JumpIf{Cond: bpf.JumpEqual, Val: 0x02, SkipFalse: 1},
	bpf.RetConstant{Val: 120},
	bpf.RetConstant{Val: 0},
}

func newCapture() (*capture, error) {
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("make a packet socket: %w; ask an admin to run: modprobe af_packet", err)
	}
	c := &capture{fd: fd}
	if err := c.attach(); err != nil {
		unix.Close(fd)
		return nil, fmt.Errorf("watch %s: %w", transit.NodeLink, err)
	}
	return c, nil
}

func (c *capture) attach() error {
	program, err := bpf.Assemble(synFilter)
	if err != nil {
		return err
	}
	link, err := unix.NewIfreq(transit.NodeLink)
	if err != nil {
		return err
	}
	// This only saves work: before Linux 4.20 the filter does the same.
	_ = unix.SetsockoptInt(c.fd, unix.SOL_PACKET, unix.PACKET_IGNORE_OUTGOING, 1)
	err = errors.Join(
		unix.IoctlIfreq(c.fd, unix.SIOCGIFINDEX, link),
		unix.SetsockoptSockFprog(c.fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER,
			&unix.SockFprog{Len: uint16(len(program)), Filter: (*unix.SockFilter)(unsafe.Pointer(&program[0]))}),
		unix.SetsockoptInt(c.fd, unix.SOL_PACKET, unix.PACKET_VERSION, unix.TPACKET_V2),
		unix.SetsockoptTpacketReq(c.fd, unix.SOL_PACKET, unix.PACKET_RX_RING, &unix.TpacketReq{
			Block_size: blockSize, Block_nr: ringFrames * frameSize / blockSize, Frame_size: frameSize, Frame_nr: ringFrames,
		}),
	)
	if err != nil {
		return err
	}
	if c.ring, err = unix.Mmap(c.fd, 0, ringFrames*frameSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED); err != nil {
		return err
	}
	// Bound to one protocol, the socket would make the kernel clone every packet.
	all := binary.NativeEndian.Uint16([]byte{0, unix.ETH_P_ALL})
	return unix.Bind(c.fd, &unix.SockaddrLinklayer{Protocol: all, Ifindex: int(link.Uint32())})
}

// read calls f with each of up to limit packets, which it must not keep.
func (c *capture) read(limit int, f func([]byte)) {
	for range limit {
		frame := c.ring[c.next*frameSize:][:frameSize]
		header := (*unix.Tpacket2Hdr)(unsafe.Pointer(&frame[0]))
		if atomic.LoadUint32(&header.Status)&unix.TP_STATUS_USER == 0 {
			return
		}
		f(frame[header.Net:][:header.Snaplen])
		atomic.StoreUint32(&header.Status, unix.TP_STATUS_KERNEL)
		c.next = (c.next + 1) % ringFrames
	}
}

// TryCapture tries, in a gateway's namespace, what TCP egress needs.
func TryCapture() error {
	c, err := newCapture()
	if err != nil {
		return err
	}
	return errors.Join(unix.Munmap(c.ring), unix.Close(c.fd))
}
