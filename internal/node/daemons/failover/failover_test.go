package failover

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"
)

func listen(t *testing.T) (net.Listener, netip.AddrPort) {
	l, err := net.Listen("tcp4", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { l.Close() })
	return l, l.Addr().(*net.TCPAddr).AddrPort()
}

// server says its name to each client, and then hangs, as a lost host does.
func server(t *testing.T, name string) netip.AddrPort {
	l, address := listen(t)
	go func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			_, _ = io.WriteString(conn, name)
			context.AfterFunc(t.Context(), func() { conn.Close() })
		}
	}()
	return address
}

func TestAServerThatIsNotReadyIsLeft(t *testing.T) {
	a, b, c := server(t, "a"), server(t, "b"), server(t, "c")
	var lost atomic.Bool
	r := &Relay{Check: func(_ context.Context, s netip.AddrPort) error {
		if s == b || s == a && lost.Load() {
			return errors.New("not ready")
		}
		return nil
	}}
	r.SetServers([]netip.AddrPort{a, b, c})
	l, address := listen(t)
	go func() { _ = r.Serve(t.Context(), l) }()
	connect := func(want string) net.Conn {
		t.Helper()
		conn, err := net.Dial("tcp", address.String())
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { conn.Close() })
		_ = conn.SetDeadline(time.Now().Add(2 * time.Minute))
		name := make([]byte, 1)
		if _, err := conn.Read(name); err != nil || string(name) != want {
			t.Fatalf("reached %q (%v), want %s", name, err, want)
		}
		return conn
	}
	wantClosed := func(conn net.Conn) {
		t.Helper()
		if _, err := conn.Read(make([]byte, 1)); err != io.EOF {
			t.Fatalf("the old connection gives %v", err)
		}
	}

	r.SetServers([]netip.AddrPort{b, c, a})
	old := connect("a")
	lost.Store(true)
	wantClosed(old)
	old = connect("c")
	lost.Store(false)
	r.SetServers([]netip.AddrPort{a})
	wantClosed(old)
	connect("a")
}

func TestAServerThatIsDroppedWhileItIsCheckedIsNotUsed(t *testing.T) {
	a, b := netip.MustParseAddrPort("192.0.2.1:1"), netip.MustParseAddrPort("192.0.2.2:1")
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	r := &Relay{}
	r.Check = func(_ context.Context, s netip.AddrPort) error {
		if s == a {
			return errors.New("not ready")
		}
		r.SetServers([]netip.AddrPort{a})
		cancel()
		return nil
	}
	r.SetServers([]netip.AddrPort{a, b})
	if r.watch(ctx); r.current.server != a {
		t.Errorf("it uses %v, and the only server is %v", r.current.server, a)
	}
}
