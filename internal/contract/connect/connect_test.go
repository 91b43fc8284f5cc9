package connect

import (
	"net/netip"
	"slices"
	"testing"
)

func TestTheHostRefusesWhatANodeMustNotAskFor(t *testing.T) {
	serving := Request{Serve: "web"}
	good := func() Reply {
		return Reply{
			Addrs: []Addr{{netip.MustParseAddr("10.244.0.7"), netip.MustParseAddr("10.244.0.1")}},
			DNS:   netip.MustParseAddr("10.96.0.10"), Ports: []Port{{8080, "TCP"}},
		}
	}
	if err := good().Check(serving); err != nil {
		t.Fatal(err)
	} else if good().Check(Request{}) == nil {
		t.Error("a program that serves nothing got a port")
	}
	for name, spoil := range map[string]func(*Reply){
		"no address":           func(r *Reply) { r.Addrs = nil },
		"a loopback address":   func(r *Reply) { r.Addrs[0].Own = netip.MustParseAddr("127.0.0.1") },
		"a server on loopback": func(r *Reply) { r.DNS = netip.MustParseAddr("::ffff:127.0.0.1") },
		"text in an address":   func(r *Reply) { r.DNS = netip.MustParseAddr("fd00::a%\noptions debug") },
		"text in a protocol":   func(r *Reply) { r.Ports[0].Protocol = "\x1b[2J" },
		"too many ports":       func(r *Reply) { r.Ports = slices.Repeat(r.Ports, MaxPorts+1) },
	} {
		r := good()
		if spoil(&r); r.Check(serving) == nil {
			t.Errorf("a reply with %s was accepted", name)
		}
	}
}
