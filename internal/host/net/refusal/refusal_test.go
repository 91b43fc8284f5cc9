package refusal

import (
	"net/netip"
	"strings"
	"testing"
	"time"

	"kelp/internal/contract/ports"
)

func TestAllAreCountedAndFewAreLogged(t *testing.T) {
	var log Log
	now := time.Now()
	// lines notes a thousand flows, and returns how many of them were logged.
	lines := func(reason Reason, portOf func(uint16) uint16) (n int) {
		for i := range uint16(1000) {
			f := Flow{ports.TCP, netip.AddrPortFrom(netip.MustParseAddr("10.244.0.2"), i), netip.AddrPortFrom(netip.MustParseAddr("192.0.2.1"), portOf(i))}
			if _, logged := log.note(reason, f, now); logged {
				n++
			}
		}
		return n
	}
	same, scan := func(uint16) uint16 { return 5432 }, func(i uint16) uint16 { return i }
	if n := lines(HostAddress, same); n != 1 {
		t.Errorf("a client that tries again got %d lines", n)
	}
	if n := lines(HostAddress, scan); n != burst-1 {
		t.Errorf("a thousand ports got %d lines", n)
	}
	if n := lines(OtherUser, same); n != 1 {
		t.Errorf("after a flood, another reason got %d lines", n)
	}
	if now = now.Add(repeatEvery); lines(HostAddress, same) != 1 {
		t.Error("a lasting refusal is not logged again")
	}
	counts := log.Counts()
	if len(counts) != 2 || counts[0].Count != 3000 || counts[1].Count != 1000 || !strings.Contains(counts[0].Last, "add 5432 to network.hostLoopbackPorts") {
		t.Errorf("got %+v", counts)
	}
}
