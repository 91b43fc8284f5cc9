package connect

import (
	"maps"
	"net"
	"net/netip"
	"slices"
	"testing"
)

func TestHostNamesGoStraightToDNS(t *testing.T) {
	for before, want := range map[string]string{
		"passwd: files sss\nhosts: files mdns4_minimal [NOTFOUND=return] dns\ngroup: files": "passwd: files sss\ngroup: files\nhosts: files dns\n",
		"# hosts: none\n  hosts:\tmyhostname resolve [!UNAVAIL=return] dns\r\n":             "# hosts: none\nhosts: files dns myhostname\n",
		"": "hosts: files dns\n",
	} {
		if got := withPlainDNS(before); got != want {
			t.Errorf("%q becomes %q, want %q", before, got, want)
		}
	}
}

func TestOnlyWhatListensOnLoopbackIsMirrored(t *testing.T) {
	parse := func(texts ...string) (all []netip.AddrPort) {
		for _, text := range texts {
			all = append(all, netip.MustParseAddrPort(text))
		}
		return all
	}
	got := slices.SortedFunc(maps.Keys(onLoopback(parse("0.0.0.0:22", "[::]:80", "127.0.0.53:53", "[::1]:631", "192.0.2.1:443"))), netip.AddrPort.Compare)
	if want := parse("127.0.0.1:22", "127.0.0.1:80", "127.0.0.53:53", "[::1]:80", "[::1]:631"); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestSocketsAreListedByState(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	for states, want := range map[uint32]bool{listening: true, closing: false} {
		all, err := tcpSockets(states)
		if got := slices.Contains(all, netip.MustParseAddrPort(l.Addr().String())); err != nil || got != want {
			t.Errorf("states %b have the listener: %v, want %v: %v", states, got, want, err)
		}
	}
}
