package cnitest

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"
)

// Patience is how long a test waits for what must happen.
const Patience = 30 * time.Second

// Serve answers on a port, over TCP and UDP, with name and the client's address.
func (h *Host) Serve(t *testing.T, name string, port uint16) {
	t.Helper()
	var l net.Listener
	var c net.PacketConn
	err := h.Do(func() (err error) {
		if l, err = net.Listen("tcp", fmt.Sprint(":", port)); err == nil {
			c, err = net.ListenPacket("udp", fmt.Sprint(":", port))
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { l.Close(); c.Close() })
	answer := func(client net.Addr) []byte {
		return fmt.Appendf(nil, "%s %s", name, netip.MustParseAddrPort(client.String()).Addr())
	}
	go func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			_, _ = conn.Write(answer(conn.RemoteAddr()))
			conn.Close()
		}
	}()
	go func() {
		buf := make([]byte, 1)
		for _, from, err := c.ReadFrom(buf); err == nil; _, from, err = c.ReadFrom(buf) {
			_, _ = c.WriteTo(answer(from), from)
		}
	}()
}

// Dial connects from the namespace.
func (h *Host) Dial(d *net.Dialer, network string, to netip.Addr, port uint16) (conn net.Conn, err error) {
	err = h.Do(func() error {
		conn, err = d.Dial(network, netip.AddrPortFrom(to, port).String())
		return err
	})
	return conn, err
}

// Ask returns the answer of a server that Serve started.
func (h *Host) Ask(network string, to netip.Addr, port uint16, wait time.Duration) (string, error) {
	conn, err := h.Dial(&net.Dialer{Timeout: wait}, network, to, port)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	return Exchange(conn, wait)
}

// Exchange is Ask on a connection that is already there.
func Exchange(conn net.Conn, wait time.Duration) (string, error) {
	if err := conn.SetDeadline(time.Now().Add(wait)); err != nil {
		return "", err
	}
	if strings.HasPrefix(conn.LocalAddr().Network(), "udp") {
		if _, err := io.WriteString(conn, "?"); err != nil {
			return "", err
		}
	}
	buf := make([]byte, 256)
	n, err := conn.Read(buf)
	return string(buf[:n]), err
}
