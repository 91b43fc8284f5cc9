package ingress

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"kelp/internal/net/poll"
	"kelp/internal/net/quota"
	"kelp/internal/net/relay"
	"kelp/internal/net/sock"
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
	i := slices.IndexFunc(l.pools, func(p *quota.Pool) bool { return p.Take(client.Addr()) })
	if i < 0 {
		return false
	}
	pool := l.pools[i]
	inner, err := gatewayTCP.Dial(source, target)
	if err == nil {
		err = l.loop.Add(inner, relay.StreamEvents, poll.Func(nil))
	}
	if err != nil {
		pool.Return(client.Addr())
		return false
	}
	l.streams.Join(fd, inner, 0, func() { pool.Return(client.Addr()) })
	return true
}
