package connect

import (
	"maps"
	"net/netip"
	"slices"
	"testing"

	"kelp/internal/sys/tcpdiag"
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
	var listeners []tcpdiag.Socket
	for _, address := range parse("0.0.0.0:22", "[::]:80", "127.0.0.53:53", "[::1]:631", "192.0.2.1:443") {
		listeners = append(listeners, tcpdiag.Socket{Local: address})
	}
	got := slices.SortedFunc(maps.Keys(onLoopback(listeners)), netip.AddrPort.Compare)
	if want := parse("127.0.0.1:22", "127.0.0.1:80", "127.0.0.53:53", "[::1]:80", "[::1]:631"); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
