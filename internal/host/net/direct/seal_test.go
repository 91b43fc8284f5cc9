package direct

import (
	"errors"
	"io"
	"net"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/direct"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// Root may always filter, and the kernel decides about the rest. What BestSeal's trial accepts must hold.
func TestASealedSocketKeepsItsConnectionAndGetsNoOther(t *testing.T) {
	for _, seal := range []Seal{Unsealed, Filter, TLSLayer} {
		if err := seal.try(); err != nil {
			t.Logf("this kernel does not give this user the seal %s: %v", seal, err)
			continue
		}
		for name, misuse := range misuses {
			// New kernels let no socket listen that has had a connection.
			if made := misuse(newHolder(t, seal)); made && seal != Unsealed || !made && seal == Unsealed && name != "listen" {
				t.Errorf("%s: %s makes a second connection: %v", seal, name, made)
			}
		}
		t.Logf("tried the seal %s", seal)
	}
}

// patience is long for what must happen, and short for what must not.
func patience(seal Seal) time.Duration {
	if seal == Unsealed {
		return time.Minute
	}
	return 100 * time.Millisecond
}

// holder has a socket whose server has hung up on it.
type holder struct {
	fd          int
	own, server *unix.SockaddrInet4
	patience    time.Duration
}

func listen(t *testing.T) (net.Listener, *unix.SockaddrInet4) {
	l := must(net.Listen("tcp4", "127.0.0.1:0"))
	t.Cleanup(func() { l.Close() })
	return l, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: l.Addr().(*net.TCPAddr).Port}
}

func newHolder(t *testing.T, seal Seal) holder {
	l, server := listen(t)
	// With a port of its own choice, a second connection has the addresses of the first.
	spare := must(unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0))
	must(0, unix.Bind(spare, &unix.SockaddrInet4{Addr: server.Addr}))
	own := must(unix.Getsockname(spare)).(*unix.SockaddrInet4)
	unix.Close(spare)
	fd := must(unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_NONBLOCK, 0))
	t.Cleanup(func() { unix.Close(fd) })
	must(0, unix.Bind(fd, own))
	if err := unix.Connect(fd, server); !errors.Is(err, unix.EINPROGRESS) {
		t.Fatal(err)
	}
	peer := must(l.Accept()).(*net.TCPConn)
	must(0, seal.apply(fd, direct.FlowOf(fd)))
	must(io.WriteString(peer, "hello"))
	if heard := make([]byte, 5); !direct.Await(fd, unix.POLLIN, time.Minute) || string(heard[:must(unix.Read(fd, heard))]) != "hello" {
		t.Fatalf("%s: the peer's bytes do not arrive", seal)
	}
	must(0, errors.Join(peer.SetLinger(0), peer.Close()))
	direct.Await(fd, unix.POLLERR, time.Minute)
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_LOCK_FILTER, 0)
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_DETACH_FILTER, 0)
	_ = unix.Connect(fd, server) // This collects the error, after which the kernel disconnects by itself.
	_ = direct.Disconnect(fd)
	_, _ = unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ERROR)
	return holder{fd, own, server, patience(seal)}
}

func (h holder) isConnected() bool {
	direct.Await(h.fd, unix.POLLOUT, h.patience)
	return direct.FlowOf(h.fd).Peer.IsValid()
}

var misuses = map[string]func(holder) bool{
	"connect": func(h holder) bool {
		_ = unix.Connect(h.fd, h.server)
		return h.isConnected()
	},
	"Fast Open": func(h holder) bool {
		if err := unix.Sendto(h.fd, []byte("fast"), unix.MSG_FASTOPEN|unix.MSG_NOSIGNAL, h.server); errors.Is(err, unix.EOPNOTSUPP) {
			_ = unix.Connect(h.fd, h.server) // The host has it turned off.
		}
		return h.isConnected()
	},
	"listen": func(h holder) bool {
		_ = unix.Listen(h.fd, 1)
		conn, err := net.DialTimeout("tcp4", direct.AddrPort(h.own).String(), h.patience)
		return err == nil && conn.Close() == nil
	},
}
