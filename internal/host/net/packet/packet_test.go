package packet

import (
	"bytes"
	"encoding/hex"
	"net/netip"
	"testing"
)

// SYNs from port 40000 to port 80, with an MSS option, four bytes of data and no checksums.
var (
	syn4 = unhex("45000030000140004006" + "0000" + "0af40002" + "c0000207" + synTCP)
	syn6 = unhex("60000000001c0640" + "fd440000000000000000000000000002" + "20010db8000000000000000000000007" + synTCP)
)

const synTCP = "9c400050" + "ffffffff" + "00000000" + "6002ffff" + "00000000" + "0204ffc8" + "64617461"

func unhex(s string) []byte {
	b, err := hex.DecodeString(s)
	if err != nil {
		panic(err)
	}
	return b
}

// onesSum is the Internet checksum done another way: as a remainder. A part
// that carries its own checksum leaves none.
func onesSum(parts ...[]byte) int {
	rest, all := 0, bytes.Join(parts, nil)
	for _, b := range append(all, make([]byte, len(all)%2)...) {
		rest = (rest<<8 + int(b)) % 0xffff
	}
	return rest
}

func checkSums(t *testing.T, p []byte) {
	t.Helper()
	src, dst, protocol, payload, ok := parseIP(p)
	if !ok || src.Is4() && onesSum(p[:ipv4Size]) != 0 {
		t.Fatalf("bad IP header in %x", p)
	}
	checkPayloadSum(t, src, dst, protocol, payload)
}

func checkPayloadSum(t *testing.T, src, dst netip.Addr, protocol byte, payload []byte) {
	t.Helper()
	pseudo := bytes.Join([][]byte{src.AsSlice(), dst.AsSlice(), {0, protocol}, be.AppendUint32(nil, uint32(len(payload)))}, nil)
	if protocol == protoICMP {
		pseudo = nil
	}
	if onesSum(pseudo, payload) != 0 {
		t.Fatalf("bad checksum in %x", payload)
	}
}

func TestSYN(t *testing.T) {
	for want, p := range map[string][]byte{"10.244.0.2:40000 192.0.2.7:80": syn4, "[fd44::2]:40000 [2001:db8::7]:80": syn6} {
		s, ok := ParseSYN(p)
		if got := s.Src.String() + " " + s.Dst.String(); !ok || got != want {
			t.Fatalf("got %s, %v; want %s", got, ok, want)
		}
		if _, _, _, tcp, _ := parseIP(s.Append(nil)); !bytes.HasSuffix(tcp, unhex("0204ffc8")) {
			t.Errorf("%x should end with the option, and have no data", tcp)
		}
		// The acknowledgement number wraps.
		if src, _, _, tcp, _ := parseIP(s.AppendReset(nil)); src != s.Dst.Addr() || !bytes.HasPrefix(tcp, unhex("00509c40"+"00000000"+"00000000"+"5014")) {
			t.Errorf("got the reset %x from %s", tcp, src)
		}
		for size := range len(p) - 4 {
			if _, ok := ParseSYN(p[:size]); ok {
				t.Errorf("the first %d bytes passed for a SYN", size)
			}
		}
	}
}

func TestNotASYN(t *testing.T) {
	for name, change := range map[string][2]byte{
		"a fragment": {6, 0x20}, "a later fragment": {7, 1}, "UDP": {9, protoUDP}, "a short IP header": {0, 0x44},
		"a short packet": {3, 30}, "a SYN-ACK": {33, 0x12}, "a SYN-RST": {33, 0x06}, "a short TCP header": {32, 0x40},
	} {
		p := bytes.Clone(syn4)
		p[change[0]] = change[1]
		if _, ok := ParseSYN(p); ok {
			t.Errorf("%s passed for a SYN", name)
		}
	}
}

func FuzzParseSYN(f *testing.F) {
	f.Add(syn4)
	f.Add(syn6)
	f.Fuzz(func(t *testing.T, p []byte) {
		s, ok := ParseSYN(p)
		if !ok {
			return
		}
		rebuilt := s.Append(nil)
		if again, ok := ParseSYN(rebuilt); !ok || again.Src != s.Src || again.Dst != s.Dst || !bytes.Equal(again.Append(nil), rebuilt) {
			t.Fatalf("%x does not survive as %x", p, rebuilt)
		}
		checkSums(t, rebuilt)
		checkSums(t, s.AppendReset(nil))
		checkSums(t, s.Quote().AppendUnreachable(nil, s.Dst.Addr(), NoHost))
		checkSums(t, QuoteUDP(s.Src, s.Dst).AppendUnreachable(nil, s.Dst.Addr(), NoPort))
	})
}

func FuzzParseEchoRequest(f *testing.F) {
	f.Add(unhex("4500001d000140004001"+"0000"+"0af40002"+"c0000207"+"0800000012340001"+"61"), false)
	f.Add(unhex("8000000012340001"+"61"), true)
	f.Fuzz(func(t *testing.T, p []byte, v6 bool) {
		pod, peer := netip.MustParseAddr("10.244.0.2"), netip.MustParseAddr("192.0.2.7")
		if v6 {
			pod, peer = netip.MustParseAddr("fd44::2"), netip.MustParseAddr("2001:db8::7")
		}
		echo, ok := ParseEchoRequest(bytes.Clone(p), pod)
		if !ok {
			return
		}
		checkSums(t, echo.Quote(pod, peer, echo.ID()).AppendUnreachable(nil, peer, Prohibited))
		rest := bytes.Clone(echo[6:])
		if !echo.MakeReply(peer, pod, 7) || echo.ID() != 7 || !bytes.Equal(echo[6:], rest) {
			t.Fatalf("the reply to %x is %x", p, echo)
		}
		protocol, _, _ := echoTypes(pod)
		checkPayloadSum(t, peer, pod, protocol, echo)
	})
}
