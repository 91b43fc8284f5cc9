package inbound

import (
	"bytes"
	"fmt"
	"net/netip"
	"testing"

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/config"
	"kelp/internal/contract/ports"
	"kelp/internal/host/net/access"
)

var (
	prefix, endpoint = netip.MustParsePrefix, netip.MustParseAddrPort

	testPolicy = access.New(addrs.Plan{
		IPv4: addrs.Family{Pods: prefix("10.244.0.0/16"), Services: prefix("10.96.0.0/16"), Nodes: prefix("10.97.0.0/22")},
		IPv6: addrs.Family{Pods: prefix("fd44::/56"), Services: prefix("fd96::/112"), Nodes: prefix("fd97::/64")},
	}, config.Network{})
)

// address reads "" as none.
func address(s string) netip.Addr {
	a, _ := netip.ParseAddr(s)
	return a
}

func TestPlace(t *testing.T) {
	for _, c := range []struct{ published, hostIP, target, want string }{
		{"", "", "10.244.0.2:80", "[127.0.0.1:80] true"},
		{"", "", "[fd44::2]:80", "[127.0.0.1:80 [::1]:80] true"},
		{"", "0.0.0.0", "10.244.0.2:80", "[127.0.0.1:80] true"},
		{"", "::ffff:127.0.0.2", "10.244.0.2:80", "[127.0.0.2:80] true"},
		{"", "192.0.2.1", "10.244.0.2:80", "AddressUnavailable"},
		{"192.0.2.1", "10.97.0.10", "10.244.0.2:80", "[192.0.2.1:80] false"},
		{"192.0.2.1", "192.0.2.2", "10.244.0.2:80", "AddressUnavailable"},
		{"0.0.0.0", "192.0.2.2", "10.244.0.2:80", "[192.0.2.2:80] false"},
		{"0.0.0.0", "127.0.0.1", "10.244.0.2:80", "[127.0.0.1:80] true"},
		{"0.0.0.0", "2001:db8::1", "10.244.0.2:80", "AddressUnavailable"},
		{"::", "", "10.244.0.2:80", "[0.0.0.0:80 [::]:80] false"},
		{"", "", "127.0.0.1:1", "NotPublishable"},
		{"", "", "10.97.0.1:53", "NotPublishable"},
		{"", "", "10.97.0.2:5432", "NotPublishable"},
		{"", "", "192.0.2.1:80", "NotPublishable"},
	} {
		l := ports.Listener{Protocol: ports.TCP, Port: 80, HostIP: address(c.hostIP), Targets: []netip.AddrPort{endpoint(c.target)}}
		p, problem := place(l, config.Network{PublishAddress: address(c.published)}, testPolicy, 0)
		got := fmt.Sprint(p.addresses, p.route.OwnerOnly)
		if problem != nil {
			got = string(problem.reason)
		}
		if got != c.want {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}

func TestAForbiddenPortIsShifted(t *testing.T) {
	settings := config.Network{PortMappings: []config.PortMapping{{Port: 81, HostPort: 81}, {Port: 82, HostPort: 9000}, {Port: 53, HostPort: 5353, Protocol: "UDP"}}}
	for _, c := range []struct {
		port, floor, want uint16
		exact             bool
	}{
		{80, 1024, 8080, false}, {443, 1024, 8443, false}, {1023, 1024, 9023, false}, {1024, 1024, 1024, false}, {80, 80, 80, false},
		{81, 1024, 81, false}, {82, 1024, 9000, false}, {53, 1024, 8053, false}, {80, 1024, 80, true}, {57536, 60000, 57536, false},
	} {
		p, _ := place(ports.Listener{Protocol: ports.TCP, Port: c.port, Exact: c.exact}, settings, testPolicy, c.floor)
		if got := p.addresses[0].Port(); got != c.want {
			t.Errorf("%+v: got %d", c, got)
		}
	}
}

func TestTargetsTakeTurns(t *testing.T) {
	a, b, c := endpoint("10.244.0.2:80"), endpoint("[fd44::2]:80"), endpoint("10.244.0.3:80")
	v4, v6 := address("192.0.2.1"), address("2001:db8::1")
	mixed, plain := Route{Targets: []netip.AddrPort{b, a, b, c}}, Route{Targets: []netip.AddrPort{a, c}}
	for turn, want := range []netip.AddrPort{a, c, a} {
		if mixed.pick(v4, turn) != want || mixed.pick(v6, turn) != b || plain.pick(v6, turn) != want {
			t.Errorf("turn %d: got %s, %s and %s", turn, mixed.pick(v4, turn), mixed.pick(v6, turn), plain.pick(v6, turn))
		}
	}
}

// Whatever the node sends, a default cluster listens only on loopback, only for
// its owner, and only to reach the node.
func FuzzRequest(f *testing.F) {
	f.Add([]byte(`{"listeners":[{"id":"a","owner":"\u001b","protocol":"TCP","port":80,"hostIP":"127.0.0.2","targets":["10.244.0.2:80","[fd44::2]:80"],"sourceRanges":["::/0"]}]}` + "\n"))
	f.Add([]byte(`{"listeners":[{"protocol":"UDP","port":1,"hostIP":"::","targets":[""]},null]}` + "\n{}\n"))
	f.Fuzz(func(t *testing.T, stream []byte) {
		for reader := ports.RequestFormat.NewReader(bytes.NewReader(stream)); ; {
			request, err := reader.Read()
			if err != nil {
				return
			}
			for _, l := range request.Listeners {
				p, problem := place(l, config.Network{}, testPolicy, 1024)
				if problem != nil {
					if text := problem.what + problem.remedy; text != ports.Printable(text) {
						t.Fatalf("%q is not fit to print", text)
					}
					continue
				}
				for _, a := range p.addresses {
					if !a.Addr().IsLoopback() || a.Port() == 0 || !p.route.OwnerOnly {
						t.Fatalf("%+v is placed at %+v", l, p)
					}
					if len(l.Targets) > 0 && !testPolicy.Inside(p.route.pick(a.Addr(), int(l.Port)).Addr()) {
						t.Fatalf("%+v leads outside", l)
					}
				}
			}
		}
	})
}
