// Package direct is the shim's side of direct sockets, which package contract/direct
// describes. The shim takes over a pod's connect and accept, makes the ordinary connection
// itself, and puts the host's socket in its place if one comes.
package direct

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/direct"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/runtime/spec"
	"kelp/internal/sys/conntrack"
	"kelp/internal/sys/netns"
	"kelp/internal/sys/unixsock"
)

// Pod is the direct sockets of one pod's containers.
type Pod struct {
	addresses addrs.Plan
	index     int
	// own has the pod's addresses, by their length in bits.
	own map[int]netip.Addr
	// network is the pod's network namespace, and sockets is nodefs.Sockets.
	network   string
	sockets   *os.File
	conntrack conntrack.Table
	// listeners take the host's offers, by their names.
	listeners map[string]*net.UnixListener

	mu sync.Mutex
	// attempts are the connects under way, by the inode of the pod's socket.
	attempts map[uint64]*attempt
	// ports are those at which a program listens through the shim.
	ports map[port]bool
	// arrivals are the connections to those ports about which the host or an accept has spoken.
	arrivals map[direct.Flow]*arrival
	// waiting counts those that were offered.
	waiting int
	// undelivered are the connections that were accepted for a call that had gone, by their listener's inode.
	undelivered map[uint64][]accepted
	sweeping    bool
}

// Asks reports whether a container is to get direct sockets. containerd passes the
// annotation on only where the settings allow them.
func Asks(s *specs.Spec) bool {
	ns := spec.Namespace(s, specs.NetworkNamespace)
	if s.Annotations[direct.Annotation] != "true" || spec.IsSandbox(s) || ns == nil {
		return false
	}
	// A pod on the node's network has no address by which the host could know it.
	pod, podErr := os.Stat(ns.Path)
	node, nodeErr := os.Stat("/proc/self/ns/net")
	return podErr == nil && nodeErr == nil && !os.SameFile(pod, node)
}

// Open begins to take offers for the pod of a container that Asks.
func Open(s *specs.Spec) (_ *Pod, err error) {
	n, err := plan.Load()
	if err != nil {
		return nil, err
	}
	p := &Pod{
		addresses: n.Addresses, index: n.Index, own: map[int]netip.Addr{}, network: spec.Namespace(s, specs.NetworkNamespace).Path, listeners: map[string]*net.UnixListener{},
		attempts: map[uint64]*attempt{}, ports: map[port]bool{}, arrivals: map[direct.Flow]*arrival{}, undelivered: map[uint64][]accepted{},
	}
	if p.sockets, err = os.Open(nodefs.Sockets); err != nil {
		return nil, err
	} else if p.conntrack.Socket, err = conntrack.Socket(); err != nil {
		return nil, err
	}
	var own []net.Addr
	if err := p.inNetwork(func() (err error) { own, err = net.InterfaceAddrs(); return err }); err != nil {
		return nil, fmt.Errorf("read the pod's addresses: %w", err)
	}
	for _, a := range own {
		prefix, _ := netip.ParsePrefix(a.String())
		if !p.family(prefix.Addr()).Pods.Contains(prefix.Addr()) {
			continue
		}
		name := direct.PodSocket(prefix.Addr())
		l, err := unixsock.Listen(p.sockets, name)
		if err != nil {
			return nil, errors.Join(err, p.Close())
		}
		p.listeners[name], p.own[prefix.Addr().BitLen()] = l, prefix.Addr()
		go unixsock.Serve(l, p.takeOffer)
	}
	return p, nil
}

// Close stops the host's offers.
func (p *Pod) Close() error {
	var errs []error
	for name, l := range p.listeners {
		errs = append(errs, unix.Unlinkat(int(p.sockets.Fd()), name, 0), l.Close())
	}
	return errors.Join(errs...)
}

func (p *Pod) inNetwork(f func() error) error { return netns.Do(p.network, f) }

func (p *Pod) family(a netip.Addr) addrs.Family {
	if a.Is4() {
		return p.addresses.IPv4
	}
	return p.addresses.IPv6
}

// isOutside reports whether a connection to an address leaves the cluster.
func (p *Pod) isOutside(a netip.Addr) bool { return a.IsGlobalUnicast() && !p.family(a).Contains(a) }

// isRemotePod reports whether an address is that of a pod on another node.
func (p *Pod) isRemotePod(a netip.Addr) bool {
	return p.family(a).Pods.Contains(a) && !p.family(a).PodSlice(p.index).Contains(a)
}

// takeOffer hangs up on one that nobody wants.
func (p *Pod) takeOffer(host *net.UnixConn) {
	offer, err := direct.OfferFormat.Read(host)
	if err != nil {
		return
	}
	reserve := p.reserveArrival
	if offer.Kind == direct.Outward {
		reserve = p.reserveAttempt
	}
	shown, settle := reserve(offer.Flow)
	if settle == nil {
		return
	}
	fd := -1
	if direct.FlowFormat.Write(host, shown) == nil {
		fd, _ = unixsock.ReceiveFD(host) // With none, the connection stays an ordinary one.
	}
	settle(fd)
}
