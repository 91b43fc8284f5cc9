package packet

import (
	"bytes"
	"net/netip"
	"testing"
)

func segment(src, dst string, flags byte, rest ...byte) []byte {
	header := []byte{0, 1, 0, 2, 0, 0, 0, 1, 0, 0, 0, 0, 7 << 4, flags, 1, 0, 0, 0, 0, 0, optionNOP, optionNOP, optionNOP, optionNOP, optionMSS, 4, 0xff, 0}
	return appendTCP(nil, netip.MustParseAddr(src), netip.MustParseAddr(dst), append(header, rest...))
}

func TestBurstSurvivesTheTunnel(t *testing.T) {
	mtu := func(netip.Addr) int { return 1400 }
	for _, ends := range [][2]string{{"10.0.0.1", "10.0.0.2"}, {"fd00::1", "fd00::2"}} {
		want := segment(ends[0], ends[1], flagACK, bytes.Repeat([]byte("data!"), 999)...)
		b := bytes.Clone(want)
		if !Pack(b, Offload{Segment: 1000}) {
			t.Fatal("Pack refused")
		}
		o := Unpack(b, mtu)
		// This is what a network card would do.
		be.PutUint16(b[o.Start+o.Field:], fold(sum(b[o.Start:])))
		if !bytes.Equal(b, want) || o.Segment != 1000 || o.Headers != len(b)-5*999 {
			t.Errorf("from %s: got %+v and the headers %x, want %x", ends[0], o, b[:o.Headers], want[:o.Headers])
		}

		syn := segment(ends[0], ends[1], flagSYN)
		o = Unpack(syn, mtu)
		if got := int(be.Uint16(syn[len(syn)-2:])); o.Start+tcpSize+got != 1400 {
			t.Errorf("from %s: the SYN offers %d", ends[0], got)
		}
	}
}

func FuzzBurst(f *testing.F) {
	f.Add(segment("10.0.0.1", "10.0.0.2", flagSYN), true, 20, 16)
	f.Add(segment("fd00::1", "fd00::2", flagACK, 1, 2, 3), true, 42, 6)
	f.Fuzz(func(t *testing.T, b []byte, partial bool, start, field int) {
		b = bytes.Clone(b)
		to := Destination(b)
		o := Unpack(b, func(netip.Addr) int { return 1400 })
		if o.Headers > len(b) || o.Partial && o.Start+o.Field+2 > o.Headers || Destination(b) != to {
			t.Errorf("got %+v for %x", o, b)
		}
		Pack(b, Offload{Partial: partial, Start: int(int16(start)), Field: int(int16(field))})
	})
}
