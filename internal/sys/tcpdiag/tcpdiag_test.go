package tcpdiag

import (
	"net"
	"net/netip"
	"slices"
	"testing"
)

func TestSocketsAreListedByState(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	conn, err := net.Dial("tcp", l.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	server, client := netip.MustParseAddrPort(l.Addr().String()), netip.MustParseAddrPort(conn.LocalAddr().String())
	for states, want := range map[States][]Socket{Listening: {{server, netip.MustParseAddrPort("0.0.0.0:0")}}, Open: {{server, client}}, Closing: {}} {
		all, err := List(states)
		if got := slices.DeleteFunc(all, func(s Socket) bool { return s.Local != server }); err != nil || !slices.Equal(got, want) {
			t.Errorf("the states %b have %v, want %v: %v", states, got, want, err)
		}
	}
}
