package direct

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"math"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"

	"kelp/internal/contract/direct"
	"kelp/internal/contract/member"
	"kelp/internal/host/net/sock"
	"kelp/internal/host/net/transit"
	"kelp/internal/sys/duplex"
	"kelp/internal/sys/unixsock"
	"kelp/internal/sys/untrusted"
)

const (
	// maxHandshakes bounds those under way in each direction.
	maxHandshakes = 512
	// commitTime is how long a handshake may take at the host that is called.
	commitTime = 10 * time.Second
	// restTime is how long a host that could not be reached is left alone.
	restTime = 30 * time.Second
)

// Port is the TCP port at which a host takes direct connections, given its mesh's port.
func Port(meshPort uint16) uint16 { return meshPort + 1 }

// Listen opens Port wherever the mesh listens.
func Listen(mesh netip.AddrPort) (*os.File, error) {
	if mesh.Port() == math.MaxUint16 {
		return nil, errors.New("network.directSockets needs the TCP port after meshPort; set a lower meshPort")
	}
	local, options := mesh.Addr(), []sock.Option{sock.ReuseAddr}
	if !local.IsLoopback() && transit.KernelHasIPv6() {
		local, options = netip.IPv6Unspecified(), append(options, sock.Int(unix.SOL_IPV6, unix.IPV6_V6ONLY, 0))
	} else if !local.IsLoopback() {
		local = netip.IPv4Unspecified()
	}
	fd, err := sock.Spec{Type: unix.SOCK_STREAM, Options: options}.Listen(netip.AddrPortFrom(local, Port(mesh.Port())))
	if err != nil {
		return nil, fmt.Errorf("network.directSockets: listen on TCP port %d: %w; free that port, or set another meshPort, which it follows", Port(mesh.Port()), err)
	}
	return os.NewFile(uintptr(fd), "direct"), nil
}

// Hosts makes the connections between this host's pods and other hosts'.
type Hosts struct {
	Pods
	// Key is the mesh's private key.
	Key member.Key
	// Owner returns the member whose pod has an address, this node included. heard is
	// where the mesh has last heard from it, and is valid only while it answers.
	Owner func(pod netip.Addr) (_ member.Member, heard netip.Addr, ok bool)

	// resting has the error of each address that could not be reached, for restTime.
	resting sync.Map
}

// Serve answers the node's shims and the other hosts, until both listeners are closed.
func (h *Hosts) Serve(node *net.UnixListener, others net.Listener) {
	calling, called := make(chan struct{}, maxHandshakes), make(chan struct{}, maxHandshakes)
	rarely := rate.Sometimes{First: 5, Interval: time.Minute}
	ifRoom := func(slots chan struct{}, f func() error) {
		select {
		case slots <- struct{}{}:
			// The connection stays an ordinary one. These two errors mean that its other pod wants it so.
			if err := f(); err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, fs.ErrNotExist) {
				rarely.Do(func() { slog.Warn("a connection between hosts is not direct", "error", untrusted.Text(err.Error())) })
			}
			<-slots
		default:
		}
	}
	go unixsock.Serve(node, func(shim *net.UnixConn) { ifRoom(calling, func() error { return h.call(shim) }) })
	duplex.Accept(others, func(conn *net.TCPConn) {
		defer conn.Close()
		ifRoom(called, func() error { return h.answer(conn) })
	})
}

func (h *Hosts) isOwn(pod netip.AddrPort) bool {
	m, _, ok := h.Owner(pod.Addr())
	return ok && m.MeshKey == h.Key.Public()
}

func (h *Hosts) call(shim *net.UnixConn) error {
	deadline := time.Now().Add(direct.Patience)
	_ = shim.SetReadDeadline(deadline)
	request, err := direct.RequestFormat.Read(shim)
	if err != nil {
		return err
	}
	// The node names the members, so only an address from which one has answered is called.
	peer, heard, ok := h.Owner(request.Flow.Peer.Addr())
	if !ok || !h.isOwn(request.Flow.Local) {
		return errors.New("a node speaks only for its own pods, and to those of members")
	} else if !heard.IsValid() {
		return fmt.Errorf("the node %s has not answered the mesh", peer.Name)
	}
	conn, err := h.dial(peer.Name, netip.AddrPortFrom(heard, Port(peer.Endpoint.Port())), deadline)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := introduce(conn, h.Key, peer.MeshKey, request.Flow); err != nil {
		return err
	}
	return withFD(conn, func(fd int) error {
		s, err := h.seal(fd, direct.Mesh, request.Shown)
		if err != nil {
			return err
		}
		return s.give(shim)
	})
}

func (h *Hosts) dial(name string, address netip.AddrPort, deadline time.Time) (*net.TCPConn, error) {
	if failure, ok := h.resting.Load(address); ok {
		return nil, failure.(error)
	}
	conn, err := (&net.Dialer{Deadline: deadline, KeepAlive: -1}).DialTCP(context.Background(), "tcp", netip.AddrPort{}, address)
	if err != nil {
		err = fmt.Errorf("%w; set network.directSockets on the node %s, and open that port", err, name)
		h.resting.Store(address, err)
		time.AfterFunc(restTime, func() { h.resting.Delete(address) })
		return nil, err
	}
	return conn, conn.SetDeadline(deadline)
}

func (h *Hosts) answer(conn *net.TCPConn) error {
	_ = conn.SetDeadline(time.Now().Add(commitTime))
	flow, confirm, err := identify(conn, h.Key, func(f direct.Flow) (member.Key, bool) {
		caller, _, ok := h.Owner(f.Local.Addr())
		return caller.MeshKey, ok && !h.isOwn(f.Local) && h.isOwn(f.Peer)
	})
	if err != nil {
		return err
	}
	r, err := h.reserve(direct.Offer{Kind: direct.Mesh, Flow: flow.Reverse()})
	if err != nil {
		return err
	}
	defer r.shim.Close()
	return withFD(conn, func(fd int) error {
		// A seal may fail once the caller has closed its half, and by then the ordinary connection is given up.
		s, err := h.seal(fd, direct.Mesh, r.shown)
		if err != nil {
			return err
		} else if err := confirm(); err != nil {
			return err
		} else if _, err := io.ReadFull(conn, make([]byte, 1)); err != nil { // This is direct.Commit.
			return err
		}
		return s.give(r.shim)
	})
}

func withFD(conn *net.TCPConn, use func(fd int) error) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	controlErr := raw.Control(func(fd uintptr) { err = use(int(fd)) })
	return errors.Join(controlErr, err)
}
