package inbound

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"kelp/internal/host/net/poll"
	"kelp/internal/host/net/relay"
	"kelp/internal/host/net/sock"
)

// acceptTurn is how many clients are accepted before open streams get their turn.
const acceptTurn = 32

var gatewayTCP = relay.TCP(sock.Transparent, sock.Int(unix.SOL_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1))

func (l *listener) accept(uint32) {
	for range acceptTurn {
		fd, client, err := sock.Accept(l.fd)
		if err != nil {
			return
		}
		if !l.connect(fd, client) {
			unix.Close(fd) // This resets it.
		}
	}
}

func (l *listener) connect(fd int, client netip.AddrPort) bool {
	source, target, ok := l.admit(client, l.address)
	if !ok {
		return false
	}
	giveBack := l.take(client.Addr(), l.route.Others != nil && source.Addr() == l.route.Others.Source)
	if giveBack == nil {
		return false
	}
	inner, err := l.Direct.Marked(relay.HoldingACK(gatewayTCP)).Dial(source, target)
	if err == nil {
		err = l.loop.Add(inner, relay.StreamEvents, poll.Func(nil))
	}
	if err != nil {
		giveBack()
		return false
	}
	isOwner := l.route.OwnerOnly
	l.streams.JoinUnless(l.Direct.Published(fd, inner, target), fd, inner, 0, func() bool { return l.stillAdmits(client, sock.Local(fd), isOwner) }, giveBack)
	return true
}

// stillAdmits reports whether the settings allow a connection that is open. Its
// listener may have closed, or have moved to an address that covers the old one.
func (l *listener) stillAdmits(client, server netip.AddrPort, isOwner bool) bool {
	if l.placed == nil {
		return true
	}
	p := l.placed()
	return slices.ContainsFunc(p.addresses, func(a netip.AddrPort) bool { return overlap(a, server) }) &&
		(isOwner || !p.route.OwnerOnly || l.owners.admits(l.protocol, client, server))
}
