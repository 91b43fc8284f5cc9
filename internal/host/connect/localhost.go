package connect

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"kelp/internal/host/net/inbound"
	"kelp/internal/sys/duplex"
	"kelp/internal/sys/netns"
	"kelp/internal/sys/tcpdiag"
)

var loopback4, loopback6 = netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()

// dialTime bounds a connection to a server on loopback whose queue is full.
const dialTime = 10 * time.Second

// localhost joins the program's loopback to the host's. Each server on the host's gets a
// listener on the program's, so that a closed port is still refused and a taken one is still taken.
type localhost struct {
	inside *netns.Thread
	// own are the ports that are left to the program, whatever the host has there.
	own     []uint16
	mirrors map[netip.AddrPort]net.Listener
	// relays counts the open connections.
	relays atomic.Int32
}

// onLoopback returns the addresses at which a program on the same host reaches these listeners through loopback.
func onLoopback(listeners []tcpdiag.Socket) map[netip.AddrPort]bool {
	all := map[netip.AddrPort]bool{}
	for _, socket := range listeners {
		switch l := socket.Local; l.Addr() {
		case netip.IPv6Unspecified():
			all[netip.AddrPortFrom(loopback6, l.Port())] = true
			fallthrough
		case netip.IPv4Unspecified():
			all[netip.AddrPortFrom(loopback4, l.Port())] = true
		default:
			if l.Addr().IsLoopback() {
				all[l] = true
			}
		}
	}
	return all
}

// mirror follows the host's listeners.
func (l *localhost) mirror() error {
	listeners, err := tcpdiag.List(tcpdiag.Listening)
	if err != nil {
		return err
	}
	wanted := onLoopback(listeners)
	for address, listener := range l.mirrors {
		if !wanted[address] {
			listener.Close()
			delete(l.mirrors, address)
		}
	}
	return l.inside.Do(func() error {
		for address := range wanted {
			if l.mirrors[address] != nil || slices.Contains(l.own, address.Port()) {
				continue
			}
			// If this fails, the program has taken the port first.
			if listener, err := net.Listen("tcp", address.String()); err == nil {
				l.mirrors[address] = listener
				go l.relay(listener, func() (net.Conn, error) { return net.DialTimeout("tcp", address.String(), dialTime) })
			}
		}
		return nil
	})
}

// publish opens ports of the program on the host's loopback, for the user alone.
func (l *localhost) publish(ports []uint16) error {
	if len(ports) == 0 {
		return nil
	}
	socket, err := inbound.OwnersSocket()
	if err != nil {
		return err
	}
	owners := inbound.NewOwners(socket, uint32(os.Geteuid()))
	for _, port := range ports {
		listeners, err := owners.ListenLocalhost(port)
		if errors.Is(err, syscall.EADDRINUSE) {
			return fmt.Errorf("--publish: the host's port %d is in use; free it, or choose another", port)
		} else if err != nil {
			return fmt.Errorf("--publish: %w", err)
		}
		for _, listener := range listeners {
			go l.relay(listener, func() (net.Conn, error) { return l.dialProgram(port) })
		}
	}
	return nil
}

func (l *localhost) dialProgram(port uint16) (conn net.Conn, err error) {
	err = l.inside.Do(func() error {
		if conn, err = net.DialTimeout("tcp", netip.AddrPortFrom(loopback4, port).String(), dialTime); err != nil {
			conn, err = net.DialTimeout("tcp", netip.AddrPortFrom(loopback6, port).String(), dialTime)
		}
		return err
	})
	return conn, err
}

// relay joins each client of a listener to a connection from dial, until the listener is closed.
func (l *localhost) relay(listener net.Listener, dial func() (net.Conn, error)) {
	duplex.Accept(listener, func(client *net.TCPConn) {
		l.relays.Add(1)
		defer l.relays.Add(-1)
		if server, err := dial(); err != nil {
			duplex.Reset(client)
		} else {
			duplex.Join(client, server.(*net.TCPConn))
		}
	})
}
