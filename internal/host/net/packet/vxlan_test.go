package packet

import (
	"bytes"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
)

func TestFinishVXLAN(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	src, dst := netip.MustParseAddr("10.8.1.2"), netip.MustParseAddr("10.8.2.3")
	for range 200 {
		for protocol, field := range map[byte]int{protoTCP: tcpChecksum, protoUDP: udpChecksum} {
			payload := make([]byte, tcpSize+random.IntN(3000))
			for i := range payload {
				payload[i] = byte(random.Uint32())
			}
			wrap := func() []byte {
				headers := be.AppendUint16(make([]byte, vxlanSize+ethernetSize-2), typeIPv4)
				return append(appendIP(headers, src, dst, protocol, len(payload)), payload...)
			}
			partial := ^fold(pseudoHeader(src, dst, protocol, len(payload)))
			be.PutUint16(payload[field:], partial)
			finished := wrap()
			FinishVXLAN(finished)
			if got := finished[len(finished)-len(payload):]; fold(sum(got)+pseudoHeader(src, dst, protocol, len(got))) != 0 {
				t.Fatalf("protocol %d, %d bytes: the checksum is wrong", protocol, len(got))
			}
			be.PutUint16(payload[field:], partial^1)
			damaged := wrap()
			if FinishVXLAN(damaged); !bytes.Equal(damaged, wrap()) {
				t.Fatalf("protocol %d, %d bytes: a damaged packet was mended", protocol, len(payload))
			}
		}
	}
}

func FuzzFinishVXLAN(f *testing.F) {
	a := netip.MustParseAddr("10.8.1.2")
	headers := be.AppendUint16(make([]byte, vxlanSize+ethernetSize-2), typeIPv4)
	udp := be.AppendUint16(make([]byte, udpChecksum), ^fold(pseudoHeader(a, a, protoUDP, 8)))
	f.Add(append(appendIP(headers, a, a, protoUDP, 8), udp...))
	f.Fuzz(func(t *testing.T, datagram []byte) {
		after, changed := slices.Clone(datagram), 0
		FinishVXLAN(after)
		for i := range after {
			if after[i] != datagram[i] {
				changed++
			}
		}
		if changed > 2 {
			t.Errorf("%d bytes changed, which is more than a checksum", changed)
		}
	})
}
