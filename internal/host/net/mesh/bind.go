package mesh

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/conn"

	"kelp/internal/host/net/sock"
	"kelp/internal/host/net/transit"
)

// maxPaths leaves room for every peer to move twice between two prunings.
const maxPaths = 3 * MaxMembers

// OpenUDP opens the host's UDP socket. Unless the endpoint is on loopback, it
// listens at every address, since the host's may change.
func OpenUDP(endpoint netip.AddrPort) (*os.File, error) {
	local := endpoint.Addr()
	if !local.IsLoopback() {
		if local = netip.IPv4Unspecified(); transit.KernelHasIPv6() {
			local = netip.IPv6Unspecified()
		}
	}
	options := append([]sock.Option{sock.IP(unix.IP_PKTINFO, unix.IPV6_RECVPKTINFO), sock.Int(unix.SOL_UDP, unix.UDP_GRO, 1)}, buffers...)
	if local.Is6() {
		options = append(options, sock.Int(unix.SOL_IPV6, unix.IPV6_V6ONLY, 0))
	}
	fd, err := sock.Spec{Type: unix.SOCK_DGRAM, Options: options}.Listen(netip.AddrPortFrom(local, endpoint.Port()))
	if errors.Is(err, unix.EADDRINUSE) {
		return nil, fmt.Errorf("listen for other nodes on UDP port %d: another program has that port; stop it", endpoint.Port())
	} else if err != nil {
		return nil, fmt.Errorf("listen for other nodes on UDP port %d: %w", endpoint.Port(), err)
	}
	// Go's poller watches a file that does not block, so each datagram would wake the keeper too.
	if err := unix.SetNonblock(fd, false); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), "bind"), nil
}

// bind is the host's side of WireGuard: a conn.Bind.
type bind struct {
	*reader
	local netip.AddrPort
	// sending is the backlog that ends here.
	sending *backlog
	recent  recentIDs

	mu sync.RWMutex
	// paths are those on which WireGuard has spoken to a peer. To any other address the
	// bind says nothing of its own, and from it takes nothing but whole messages.
	paths map[netip.AddrPort]*path
}

func newBind(s socket, c *cores, l *lookout) (*bind, error) {
	r, err := newReader(s, &c.in, l)
	if err != nil {
		return nil, err
	}
	return &bind{reader: r, local: sock.Local(int(s)), sending: &c.out, paths: map[netip.AddrPort]*path{}}, nil
}

// path returns nil for an address that has none.
func (w *bind) path(to netip.AddrPort) *path {
	w.mu.RLock()
	defer w.mu.RUnlock()
	return w.paths[to]
}

func (w *bind) addPath(to netip.AddrPort) *path {
	p := newPath(to)
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.paths) < maxPaths {
		w.paths[to] = p
	}
	return p
}

func (w *bind) keepPaths(keep map[netip.AddrPort]bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	maps.DeleteFunc(w.paths, func(to netip.AddrPort, _ *path) bool { return !keep[to] })
}

func (w *bind) Open(uint16) ([]conn.ReceiveFunc, uint16, error) {
	r := &receiver{bind: w}
	w.take = r.next
	return []conn.ReceiveFunc{r.receive}, w.local.Port(), w.file.SetReadDeadline(time.Time{})
}

// Close only ends the receiver, since WireGuard also calls it before Open.
func (w *bind) Close() error       { return w.file.SetReadDeadline(time.Now()) }
func (*bind) SetMark(uint32) error { return nil }
func (*bind) BatchSize() int       { return batchSize }

func (*bind) ParseEndpoint(s string) (conn.Endpoint, error) {
	to, err := netip.ParseAddrPort(s)
	return &endpoint{to: to}, err
}

// endpoint is a peer's address, and the host's at which the peer last arrived:
// a NAT or a firewall takes answers from no other.
type endpoint struct {
	to   netip.AddrPort
	from netip.Addr
}

// ClearSrc has nothing to do: Send does without a source that the host has lost.
func (*endpoint) ClearSrc()             {}
func (e *endpoint) SrcToString() string { return e.from.String() }
func (e *endpoint) DstToString() string { return e.to.String() }
func (e *endpoint) DstIP() netip.Addr   { return e.to.Addr() }
func (e *endpoint) SrcIP() netip.Addr   { return e.from }

func (e *endpoint) DstToBytes() []byte {
	b, _ := e.to.MarshalBinary()
	return b
}
