package testhost

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"

	"golang.org/x/sys/unix"
)

// Do calls f in the host's network namespace, as root. Sockets that f opens
// belong to the host for life; goroutines that f starts are not on the host.
func (h *Host) Do(f func() error) error { return h.init.enter(unix.CLONE_NEWNET, f) }

// Do is Host.Do for sockets that the user owns, as sock_diag reports them.
func (u *User) Do(f func() error) error {
	return u.Host.Do(func() error {
		// A socket's owner is its thread's file system ID; this thread ends with f.
		if err := errors.Join(unix.Setfsgid(int(u.GID)), unix.Setfsuid(int(u.UID))); err != nil {
			return err
		}
		return f()
	})
}

// Dial connects from the host, as root. See User.Dial.
func (h *Host) Dial(ctx context.Context, network, address string) (net.Conn, error) {
	return h.Root().Dial(ctx, network, address)
}

// Dial connects from the user's host with a socket that the user owns. The
// address has an IP address or a name that the network's DNS knows.
func (u *User) Dial(ctx context.Context, network, address string) (conn net.Conn, err error) {
	// The net package would look a name up on the machine.
	name, port, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	if _, err := netip.ParseAddr(name); err != nil {
		addr, ok := u.Host.Network.DNS.first(name, network[len(network)-1] == '6')
		if !ok {
			return nil, fmt.Errorf("dial %s: the test network has no such name", address)
		}
		address = net.JoinHostPort(addr.String(), port)
	}
	err = u.Do(func() (err error) {
		conn, err = new(net.Dialer).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// HTTPClient makes requests from the user's host, each on a new connection.
func (u *User) HTTPClient() *http.Client {
	return &http.Client{Transport: &http.Transport{DialContext: u.Dial, DisableKeepAlives: true}}
}

// Listen is net.Listen on the host, for an address such as ":80".
func (h *Host) Listen(network, address string) (l net.Listener, err error) {
	err = h.Do(func() (err error) {
		l, err = net.Listen(network, address)
		return err
	})
	return l, err
}

// ListenPacket is net.ListenPacket on the host.
func (h *Host) ListenPacket(network, address string) (c net.PacketConn, err error) {
	err = h.Do(func() (err error) {
		c, err = net.ListenPacket(network, address)
		return err
	})
	return c, err
}
