package direct

import (
	"encoding/binary"
	"errors"
	"net/netip"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"kelp/internal/contract/direct"
	"kelp/internal/node/runtime/intercept"
	"kelp/internal/node/runtime/tracer"
)

// Feature answers a container's calls about sockets.
func (p *Pod) Feature() intercept.Feature {
	return intercept.Feature{Answer: p.answer, Calls: []intercept.Syscall{
		{Name: "connect", Number: unix.SYS_CONNECT}, {Name: "listen", Number: unix.SYS_LISTEN},
		{Name: "accept", Number: unix.SYS_ACCEPT}, {Name: "accept4", Number: unix.SYS_ACCEPT4},
		{Name: "getsockname", Number: unix.SYS_GETSOCKNAME}, {Name: "getpeername", Number: unix.SYS_GETPEERNAME},
		{Name: "io_uring_setup", Number: unix.SYS_IO_URING_SETUP},
		fastOpen("sendto", unix.SYS_SENDTO, 3), fastOpen("sendmsg", unix.SYS_SENDMSG, 2), fastOpen("sendmmsg", unix.SYS_SENDMMSG, 3),
	}}
}

// fastOpen is a call that sends, when the flags in its argument at index make it connect too.
func fastOpen(name string, number int, index uint) intercept.Syscall {
	flag := func(value uint64) []specs.LinuxSeccompArg {
		return []specs.LinuxSeccompArg{{Index: index, Op: specs.OpMaskedEqual, Value: unix.MSG_FASTOPEN, ValueTwo: value}}
	}
	return intercept.Syscall{Name: name, Number: number, Only: flag(unix.MSG_FASTOPEN), Others: flag(0)}
}

func (p *Pod) answer(call intercept.Call) intercept.Answer {
	if call.ByRuntime {
		return intercept.Answer{}
	} else if call.Number == unix.SYS_IO_URING_SETUP {
		// Its accepts would not pass here, and so would miss their direct sockets. Programs fall back to epoll.
		return intercept.Outcome(unix.ENOSYS)
	}
	number := int(int32(call.Args[0]))
	fd, err := call.Take(number)
	if err != nil {
		// The kernel's accept would miss a direct socket, so none may come. That happens on an
		// old kernel once a program's first thread has ended.
		if (call.Number == unix.SYS_ACCEPT || call.Number == unix.SYS_ACCEPT4) && tracer.OpenFlags(call.Thread, number) != 0 && call.Waits() {
			p.mu.Lock()
			defer p.mu.Unlock()
			clear(p.ports)
		}
		return intercept.Answer{}
	}
	defer unix.Close(fd)
	if label, isDirect := direct.LabelOf(fd); isDirect {
		return answerDirect(call, fd, p.shown(label))
	}
	// Go listens with Multipath TCP, whose clients here use plain TCP.
	protocol, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PROTOCOL)
	if protocol != unix.IPPROTO_TCP && (protocol != unix.IPPROTO_MPTCP || call.Number == unix.SYS_CONNECT) || !direct.FlowOf(fd).Local.IsValid() {
		return intercept.Answer{}
	}
	switch call.Number {
	case unix.SYS_CONNECT:
		return p.connect(call, fd)
	case unix.SYS_LISTEN:
		return p.listen(call, fd)
	case unix.SYS_ACCEPT, unix.SYS_ACCEPT4:
		return p.accept(call, fd)
	}
	return intercept.Answer{}
}

// shown returns a direct socket's addresses in the cluster.
func (p *Pod) shown(l direct.Label) direct.Flow {
	own := p.own[l.Peer.Addr().Unmap().BitLen()]
	if l.Peer.Addr().Is6() {
		own = netip.AddrFrom16(own.As16())
	}
	return direct.Flow{Local: netip.AddrPortFrom(own, l.LocalPort), Peer: l.Peer}
}

// answerDirect lets none of these calls go on with a socket of the host's.
func answerDirect(call intercept.Call, fd int, shown direct.Flow) intercept.Answer {
	isConnected := direct.FlowOf(fd).Peer.IsValid()
	switch call.Number {
	case unix.SYS_GETSOCKNAME:
		return intercept.Outcome(writeAddress(call, shown.Local))
	case unix.SYS_GETPEERNAME:
		if !isConnected {
			return intercept.Outcome(unix.ENOTCONN)
		}
		return intercept.Outcome(writeAddress(call, shown.Peer))
	case unix.SYS_CONNECT:
		switch to, err := readAddress(call); {
		case errors.Is(err, errUnspecified):
			return intercept.Outcome(direct.Disconnect(fd))
		case isConnected && to == shown.Peer:
			return intercept.Result(0) // A signal has made the program repeat its call.
		case isConnected:
			return intercept.Outcome(unix.EISCONN)
		}
		return intercept.Outcome(unix.EPERM)
	case unix.SYS_LISTEN, unix.SYS_ACCEPT, unix.SYS_ACCEPT4:
		return intercept.Outcome(unix.EINVAL)
	}
	return intercept.Outcome(unix.EOPNOTSUPP)
}

var errUnspecified = errors.New("the address is AF_UNSPEC")

// readAddress reads that of a connect. It fails for one that has a scope.
func readAddress(call intercept.Call) (netip.AddrPort, error) {
	var raw [unix.SizeofSockaddrInet6]byte
	size := min(int(uint32(call.Args[2])), len(raw))
	if err := call.Read(call.Args[1], raw[:size]); err != nil {
		return netip.AddrPort{}, err
	}
	switch family, port := binary.NativeEndian.Uint16(raw[:]), binary.BigEndian.Uint16(raw[2:]); {
	case family == unix.AF_UNSPEC && size >= 2:
		return netip.AddrPort{}, errUnspecified
	case family == unix.AF_INET && size >= unix.SizeofSockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(raw[4:])), port), nil
	case family == unix.AF_INET6 && size == unix.SizeofSockaddrInet6 && [4]byte(raw[24:]) == [4]byte{}:
		return netip.AddrPortFrom(netip.AddrFrom16([16]byte(raw[8:])), port), nil
	}
	return netip.AddrPort{}, unix.EINVAL
}

// writeAddress fills the buffer and the length that a call's second and third arguments point to.
func writeAddress(call intercept.Call, a netip.AddrPort) error {
	raw, family, offset := make([]byte, unix.SizeofSockaddrInet4), uint16(unix.AF_INET), 4
	if a.Addr().Is6() {
		raw, family, offset = make([]byte, unix.SizeofSockaddrInet6), unix.AF_INET6, 8
	}
	binary.NativeEndian.PutUint16(raw, family)
	binary.BigEndian.PutUint16(raw[2:], a.Port())
	copy(raw[offset:], a.Addr().AsSlice())
	length := make([]byte, 4)
	if err := call.Read(call.Args[2], length); err != nil {
		return err
	}
	room := int(int32(binary.NativeEndian.Uint32(length)))
	if room < 0 {
		return unix.EINVAL
	} else if err := call.Write(call.Args[1], raw[:min(room, len(raw))]); err != nil {
		return err
	}
	return call.Write(call.Args[2], binary.NativeEndian.AppendUint32(nil, uint32(len(raw))))
}
