package relay

import (
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"kelp/internal/host/net/poll"
	"kelp/internal/host/net/sock"
)

const (
	// BatchSize is how many datagrams one call moves.
	BatchSize   = 64
	maxDatagram = 1 << 16
	// A run of equal datagrams goes through the kernel as one packet, within
	// these sizes.
	maxSegment = 1472
	maxRun     = 65000
	// datagramBuffer is asked for each way of each socket. The kernel may give less.
	datagramBuffer = 1 << 20
)

// UDP describes a datagram socket, with more options.
func UDP(more ...sock.Option) sock.Spec {
	return sock.Spec{Type: unix.SOCK_DGRAM, Options: append([]sock.Option{
		sock.Int(unix.SOL_SOCKET, unix.SO_RCVBUF, datagramBuffer),
		sock.Int(unix.SOL_SOCKET, unix.SO_SNDBUF, datagramBuffer),
	}, more...)}
}

// message is the kernel's mmsghdr.
type message struct {
	header unix.Msghdr
	size   uint32
}

// control has room for a message's ancillary data, aligned.
type control struct {
	_    [0]uint64
	data [96]byte
}

// Batch is the datagrams of one read. One serves all the sockets of a loop.
type Batch struct {
	loop      *poll.Loop
	data      []byte
	in, out   [BatchSize]message
	slots     [BatchSize]unix.Iovec
	filled    [BatchSize]unix.Iovec
	sources   [BatchSize]sock.Addr
	inExtra   [BatchSize]control
	outExtra  [BatchSize]control
	to        sock.Addr
	lastCount int
}

// NewBatch makes a batch. Only the pages that datagrams reach take memory.
func NewBatch(loop *poll.Loop) *Batch {
	b := &Batch{loop: loop, data: make([]byte, BatchSize*maxDatagram), lastCount: BatchSize}
	for i := range b.in {
		b.slots[i].Base = &b.data[i*maxDatagram]
		b.slots[i].SetLen(maxDatagram)
		b.filled[i].Base = b.slots[i].Base
		b.in[i].header = unix.Msghdr{Name: &b.sources[i][0], Iov: &b.slots[i], Iovlen: 1, Control: &b.inExtra[i].data[0]}
	}
	return b
}

// Read replaces the batch with what fd has, and returns how many that is.
func (b *Batch) Read(fd int) (int, error) {
	for i := range b.lastCount {
		b.in[i].header.Namelen = uint32(len(b.sources[i]))
		b.in[i].header.SetControllen(len(b.inExtra[i].data))
	}
	n, errno := messages(unix.SYS_RECVMMSG, fd, b.in[:])
	if b.lastCount = max(n, 0); errno != 0 {
		return 0, errno
	}
	if n > 1 {
		b.loop.Streaming()
	}
	return n, nil
}

// Data is the content of datagram i.
func (b *Batch) Data(i int) []byte { return b.data[i*maxDatagram:][:b.in[i].size] }

// Source is the sender of datagram i.
func (b *Batch) Source(i int) netip.AddrPort { return b.sources[i].Get() }

// Destination is where datagram i was sent, if its socket asked for that with
// sock.Destinations, or without a port with IP_PKTINFO.
func (b *Batch) Destination(i int) netip.AddrPort {
	extra := b.inExtra[i].data[:b.in[i].header.Controllen]
	if len(extra) < unix.SizeofCmsghdr {
		return netip.AddrPort{}
	}
	h, value := (*unix.Cmsghdr)(unsafe.Pointer(&extra[0])), extra[unix.SizeofCmsghdr:]
	if to := sock.PacketInfo(h, value); to.IsValid() {
		return netip.AddrPortFrom(to, 0)
	}
	var a sock.Addr
	copy(a[:], value)
	return a.Get()
}

// Runs calls f for each stretch of the first n datagrams that has one source
// and one destination.
func (b *Batch) Runs(n int, f func(src, dst netip.AddrPort, first, end int)) {
	for first, end := 0, 0; first < n; first = end {
		src, dst := b.Source(first), b.Destination(first)
		for end = first + 1; end < n && b.Source(end) == src && b.Destination(end) == dst; {
			end++
		}
		f(src, dst, first, end)
	}
}

// Outlet is where datagrams are sent.
type Outlet struct {
	FD int
	// From and To are for a socket that is not connected.
	From netip.Addr
	To   netip.AddrPort
	// single is set once the path has refused a run.
	single bool
}

// Write sends the datagrams from first up to end. What finds no room is
// dropped, as a router would. The error is the last that the socket gave.
func (b *Batch) Write(o *Outlet, first, end int) (err error) {
	for retried := false; first < end; {
		pending := b.pack(o, first, end)
		sent, errno := messages(unix.SYS_SENDMMSG, o.FD, pending)
		switch {
		case errno == 0:
			for _, m := range pending[:sent] {
				first += int(m.header.Iovlen)
			}
		case errno == unix.EAGAIN, errno == unix.ENOBUFS:
			return err
		case pending[0].header.Iovlen > 1 && (errno == unix.EINVAL || errno == unix.EIO || errno == unix.EMSGSIZE):
			o.single = true
		case retried:
			return errno
		default:
			// This may be the answer to an earlier datagram, which is given once.
			retried, err = true, errno
		}
	}
	return err
}

// pack builds the messages for the datagrams from first up to end.
func (b *Batch) pack(o *Outlet, first, end int) []message {
	count := 0
	for ; first < end; count++ {
		size, run := int(b.in[first].size), 1
		if !o.single && size > 0 && size <= maxSegment {
			for first+run < end && int(b.in[first+run].size) == size && (run+1)*size <= maxRun {
				run++
			}
		}
		for i := first; i < first+run; i++ {
			b.filled[i].SetLen(size)
		}
		h := &b.out[count].header
		*h = unix.Msghdr{Iov: &b.filled[first]}
		h.SetIovlen(run)
		extra := b.outExtra[count].data[:0]
		if run > 1 {
			extra = sock.AppendSegment(extra, size)
		}
		if o.To.IsValid() {
			h.Name, h.Namelen = &b.to[0], b.to.Set(o.To)
			extra = sock.AppendSource(extra, o.From)
		}
		if len(extra) > 0 {
			h.Control = &extra[0]
			h.SetControllen(len(extra))
		}
		first += run
	}
	return b.out[:count]
}

func messages(trap uintptr, fd int, list []message) (int, unix.Errno) {
	n, _, errno := unix.RawSyscall6(trap, uintptr(fd), uintptr(unsafe.Pointer(&list[0])), uintptr(len(list)), 0, 0, 0)
	return int(n), errno
}
