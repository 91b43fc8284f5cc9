// Package direct is the host's side of direct sockets, which package contract/direct
// describes. The host makes every such socket, and seals it before the node gets it.
package direct

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/direct"
	"kelp/internal/host/net/sock"
	"kelp/internal/sys/conntrack"
	"kelp/internal/sys/unixsock"
)

// Pods reaches the pods that take direct sockets.
type Pods struct {
	Seal Seal
	// Sockets is the folder that the node knows as nodefs.Sockets.
	Sockets *os.File
	// Conntrack is the node's table. Only Published needs it.
	Conntrack *conntrack.Table

	// offering is held for reading during each offer.
	offering sync.RWMutex
}

// The next three methods are for the agent's loops. They never wait, and the nil Pods has no pods.

// Outward returns nil unless the pod that has connected to server takes direct sockets. Otherwise it
// returns a function that offers the pod the host's socket, and reports whether the pod took it.
func (p *Pods) Outward(host int, pod, server netip.AddrPort) func() bool {
	if p == nil || !p.takesOffers(pod.Addr()) {
		return nil
	}
	return func() bool {
		return p.offer(host, direct.Offer{Kind: direct.Outward, Flow: direct.Flow{Local: pod, Peer: server}})
	}
}

// Marked returns the kind of socket that leads to a published port's pod.
func (p *Pods) Marked(s sock.Spec) sock.Spec {
	if p != nil {
		s.Options = append(slices.Clip(s.Options), func(fd int, v6 bool) error {
			if v6 {
				return unix.SetsockoptInt(fd, unix.SOL_IPV6, unix.IPV6_TCLASS, direct.Mark)
			}
			return unix.SetsockoptInt(fd, unix.SOL_IP, unix.IP_TOS, direct.Mark)
		})
	}
	return s
}

// handshakeTime is how long a pod has to answer the ordinary connection of a published port.
const handshakeTime = 50 * time.Millisecond

// Published is Outward for a client of a published port. inner is a Marked socket that is connecting to target.
func (p *Pods) Published(host, inner int, target netip.AddrPort) func() bool {
	if p == nil {
		return nil
	}
	client, pod, err := p.Conntrack.Translated(sock.Local(inner), target)
	if err != nil || !p.takesOffers(pod.Addr()) {
		return nil
	}
	return func() bool {
		if !direct.Await(inner, unix.POLLOUT, handshakeTime) || !direct.FlowOf(inner).Peer.IsValid() ||
			!p.offer(host, direct.Offer{Kind: direct.Published, Flow: direct.Flow{Local: pod, Peer: client}}) {
			return false
		}
		direct.CloseGently(inner)
		return true
	}
}

func (p *Pods) takesOffers(pod netip.Addr) bool {
	return unix.Fstatat(int(p.Sockets.Fd()), direct.PodSocket(pod), new(unix.Stat_t), unix.AT_SYMLINK_NOFOLLOW) == nil
}

func (p *Pods) offer(host int, o direct.Offer) bool {
	p.offering.RLock()
	defer p.offering.RUnlock()
	r, err := p.reserve(o)
	if err != nil {
		return false
	}
	defer r.shim.Close()
	s, err := p.seal(host, o.Kind, r.shown)
	return err == nil && s.give(r.shim) == nil
}

// reservation is an offer that a pod's shim has taken. Closing shim withdraws it.
type reservation struct {
	shim  *net.UnixConn
	shown direct.Flow
}

func (p *Pods) reserve(o direct.Offer) (r reservation, err error) {
	if r.shim, err = unixsock.Dial(context.Background(), p.Sockets, direct.PodSocket(o.Flow.Local.Addr())); err != nil {
		return r, err
	}
	_ = r.shim.SetReadDeadline(time.Now().Add(direct.Patience))
	if err = direct.OfferFormat.Write(r.shim, o); err == nil {
		r.shown, err = direct.FlowFormat.Read(r.shim)
	}
	if err != nil {
		r.shim.Close()
	}
	return r, err
}

// sealed is a socket of the host's that may enter the node.
type sealed int

// seal seals and labels a socket. shown is its connection as the pod's program sees it.
func (p *Pods) seal(fd int, kind direct.Kind, shown direct.Flow) (sealed, error) {
	actual := direct.FlowOf(fd)
	if !actual.Peer.IsValid() {
		return -1, unix.ENOTCONN
	} else if err := errors.Join(p.Seal.apply(fd, actual), direct.Label{Kind: kind, LocalPort: shown.Local.Port(), Peer: shown.Peer}.Put(fd)); err != nil {
		return -1, err
	}
	return sealed(fd), nil
}

func (s sealed) give(shim *net.UnixConn) error { return unixsock.SendFD(shim, int(s)) }
