package direct

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/direct"
)

type option struct{ level, name int }

// carried are the options that a program may have set before it has its direct socket, or on its listener.
// The congestion control is not among them: the pod's default would replace the one that the host's admin has chosen.
var carried = []option{
	{unix.SOL_SOCKET, unix.SO_KEEPALIVE}, {unix.SOL_SOCKET, unix.SO_LINGER}, {unix.SOL_SOCKET, unix.SO_OOBINLINE}, {unix.SOL_SOCKET, unix.SO_RCVLOWAT},
	{unix.SOL_SOCKET, unix.SO_RCVTIMEO}, {unix.SOL_SOCKET, unix.SO_SNDTIMEO}, {unix.SOL_SOCKET, unix.SO_ZEROCOPY},
	{unix.SOL_TCP, unix.TCP_NODELAY}, {unix.SOL_TCP, unix.TCP_CORK}, {unix.SOL_TCP, unix.TCP_NOTSENT_LOWAT}, {unix.SOL_TCP, unix.TCP_USER_TIMEOUT},
	{unix.SOL_TCP, unix.TCP_KEEPIDLE}, {unix.SOL_TCP, unix.TCP_KEEPINTVL}, {unix.SOL_TCP, unix.TCP_KEEPCNT},
}

func (o option) get(fd, room int) []byte { return direct.Option(fd, o.level, o.name, room) }

// carryOptions makes the host's socket behave as the pod's would. An option that the host refuses keeps the host's value.
func carryOptions(from, to int) {
	for _, o := range carried {
		if value := o.get(from, 16); value != nil && !bytes.Equal(value, o.get(to, 16)) {
			_ = unix.SetsockoptString(to, o.level, o.name, string(value))
		}
	}
	// A buffer whose size nobody has set grows by itself, and the kernel doubles a size that is set.
	set, _ := unix.GetsockoptInt(from, unix.SOL_SOCKET, unix.SO_BUF_LOCK)
	for bit, name := range map[int]int{unix.SOCK_SNDBUF_LOCK: unix.SO_SNDBUF, unix.SOCK_RCVBUF_LOCK: unix.SO_RCVBUF} {
		if size, err := unix.GetsockoptInt(from, unix.SOL_SOCKET, name); err == nil && set&bit != 0 {
			_ = unix.SetsockoptInt(to, unix.SOL_SOCKET, name, size/2)
		}
	}
	_ = unix.SetNonblock(to, !blocks(from))
}

// drop resets a connection of which the shim has the only descriptor.
func drop(fd int) {
	_ = unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}) // It cannot fail for a socket.
	unix.Close(fd)
}

func blocks(fd int) bool {
	flags, _ := unix.FcntlInt(uintptr(fd), unix.F_GETFL, 0)
	return flags&unix.O_NONBLOCK == 0
}

func inode(fd int) uint64 {
	var st unix.Stat_t
	_ = unix.Fstat(fd, &st) // It cannot fail for an open socket.
	return st.Ino
}

// mark puts direct.Mark on a socket's packets until undo.
func mark(fd int, to netip.Addr) (undo func()) {
	o := option{unix.SOL_IP, unix.IP_TOS}
	if to.Unmap().Is6() {
		o = option{unix.SOL_IPV6, unix.IPV6_TCLASS}
	}
	// Without the mark, the connection stays an ordinary one.
	before, _ := unix.GetsockoptInt(fd, o.level, o.name)
	_ = unix.SetsockoptInt(fd, o.level, o.name, direct.Mark)
	return func() { _ = unix.SetsockoptInt(fd, o.level, o.name, before) }
}

// isMarked reports whether the handshake of a connection that was accepted had direct.Mark.
func isMarked(fd int, peer netip.Addr) bool {
	ask, answers, kind := option{unix.SOL_IP, unix.IP_RECVTOS}, option{unix.SOL_IP, unix.IP_PKTOPTIONS}, int32(unix.IP_TOS)
	if peer.Is6() {
		ask, answers, kind = option{unix.SOL_IPV6, unix.IPV6_RECVTCLASS}, option{unix.SOL_IPV6, unix.IPV6_2292PKTOPTIONS}, unix.IPV6_TCLASS
	}
	if asked, _ := unix.GetsockoptInt(fd, ask.level, ask.name); asked == 0 && unix.SetsockoptInt(fd, ask.level, ask.name, 1) == nil {
		defer func() { _ = unix.SetsockoptInt(fd, ask.level, ask.name, 0) }()
	}
	messages, _ := unix.ParseSocketControlMessage(answers.get(fd, 256))
	for _, m := range messages {
		if m.Header.Type == kind && len(m.Data) == 4 {
			const congestionBits = 0b11
			return binary.NativeEndian.Uint32(m.Data)&^congestionBits == direct.Mark
		}
	}
	return false
}

// maxDescriptors bounds the search of isAlone, which takes about two microseconds for each.
const maxDescriptors = 4096

// isAlone reports whether a thread knows a socket by one descriptor only, and has it in no epoll
// set. Any other reference would still lead to the pod's socket once that is replaced.
func isAlone(thread int, inode uint64) bool {
	process, err := os.OpenRoot(fmt.Sprint("/proc/", thread))
	if err != nil {
		return false
	}
	defer process.Close()
	folder, err := process.Open("fd")
	if err != nil {
		return false
	}
	defer folder.Close()
	names, err := folder.Readdirnames(maxDescriptors + 1)
	if err != nil || len(names) > maxDescriptors {
		return false
	}
	socket, watched := fmt.Sprintf("socket:[%d]", inode), fmt.Appendf(nil, " ino:%x ", inode)
	references, target, dir := 0, make([]byte, 32), int(folder.Fd())
	for _, name := range names {
		size, _ := unix.Readlinkat(dir, name, target)
		switch string(target[:max(size, 0)]) {
		case socket:
			references++
		case "anon_inode:[eventpoll]":
			if entries, _ := process.ReadFile("fdinfo/" + name); bytes.Contains(entries, watched) {
				return false
			}
		}
	}
	return references == 1
}
