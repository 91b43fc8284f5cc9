package mesh

import (
	"bytes"
	"encoding/json"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/member"
	"kelp/internal/host/net/transit"
)

// The mesh as a whole is tested between test hosts, in package uplink.

var at, prefix = netip.MustParseAddrPort, netip.MustParsePrefix

func settings(endpoint string) Settings {
	return Settings{
		Spec: transit.Spec{Addresses: addrs.Plan{IPv4: addrs.Family{Pods: prefix("10.244.0.0/16"), Nodes: prefix("10.97.0.0/22")}}},
		Mesh: member.Mesh{PrivateKey: member.Key{1}, Endpoint: at(endpoint)},
	}
}

func cut(message []byte, size int) (pieces [][]byte) {
	for data := range slices.Chunk(message, size) {
		header := pieceHeader(message, len(pieces), size)
		pieces = append(pieces, append(header[:], data...))
	}
	return pieces
}

func TestPiecesJoinInAnyOrder(t *testing.T) {
	source := rand.NewChaCha8([32]byte{})
	random := rand.New(source)
	var a assembly
	var whole messageBuffer
	for range 200 {
		// Two messages arrive mixed and with a piece twice, after one that lacks a piece.
		var messages, got [][]byte
		var pieces [][]byte
		for i := range 3 {
			message := make([]byte, 2000+random.IntN(transit.MeshMTU-2000))
			_, _ = source.Read(message)
			if parts := cut(message, leastMTU-48-pieceHeaderSize+random.IntN(1000)); i == 0 {
				pieces = append(parts[1:], parts[1])
			} else {
				messages, pieces = append(messages, message), append(pieces, parts...)
			}
		}
		random.Shuffle(len(pieces), func(i, j int) { pieces[i], pieces[j] = pieces[j], pieces[i] })
		for _, piece := range pieces {
			if n, _ := a.add(piece, whole[:]); n > 0 {
				got = append(got, bytes.Clone(whole[:n]))
			}
		}
		slices.SortFunc(messages, bytes.Compare)
		if slices.SortFunc(got, bytes.Compare); !slices.EqualFunc(got, messages, bytes.Equal) {
			t.Fatalf("got %d messages, which are not the 2 whole ones", len(got))
		}
	}
}

func TestLossIsReportedOnce(t *testing.T) {
	first, second := cut(bytes.Repeat([]byte("message1"), 30), 80), cut(bytes.Repeat([]byte("message2"), 30), 80)
	all := slices.Concat(first, second)
	for missing, want := range map[int]int{-1: 0, 0: 2, 1: 2, 2: 1, 3: 1, 4: 1} {
		var a assembly
		var whole messageBuffer
		reports := 0
		for i, piece := range all {
			if i == missing {
				continue
			}
			if _, lost := a.add(piece, whole[:]); lost {
				reports++
			}
		}
		if reports != want {
			t.Errorf("without piece %d there are %d reports, want %d", missing, reports, want)
		}
	}
}

func TestOnlyTheReceiverCanReportLoss(t *testing.T) {
	r := &receiver{bind: &bind{}, way: &path{}}
	sent, other := bytes.Repeat([]byte("message1"), 30), bytes.Repeat([]byte("message2"), 30)
	r.recent.add(sent)
	cutsAfter := func(message []byte) bool {
		report := lossReport(cut(message, 80)[0])
		r.open(report[:], nil)
		return r.way.cuts(cutSegments)
	}
	if cutsAfter(other) || cutsAfter(make([]byte, 240)) {
		t.Error("a report of a message that was never sent is believed")
	}
	if !cutsAfter(sent) {
		t.Error("a true report is ignored")
	}
	if cutsAfter(sent) {
		t.Error("bursts are still cut after their count, or a report counts twice")
	}
}

func FuzzDatagrams(f *testing.F) {
	pieces := cut(bytes.Repeat([]byte("message "), 8), 40)
	f.Add(pieces[0], pieces[1])
	f.Add([]byte{kindEcho, 0, 0xff, 0xff, 1, 0, 0, 0, 0, 0, 0, 0}, []byte{kindProbe, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0})
	f.Fuzz(func(t *testing.T, first, second []byte) {
		way := &path{route: route{mtu: 1500}, nonce: 1}
		r := &receiver{bind: &bind{reader: &reader{socket: -1}}, sender: &endpoint{to: at("192.0.2.1:1")}, way: way}
		var message messageBuffer
		for _, datagram := range [][]byte{first, second} {
			if n := r.open(bytes.Clone(datagram), message[:]); n > len(first)+len(second) {
				t.Errorf("%d bytes came of %d", n, len(first)+len(second))
			}
		}
		if mtu := way.mtu.Load(); mtu != 0 && (mtu < leastMTU || mtu > 1500) {
			t.Errorf("the MTU is %d", mtu)
		}
	})
}

func TestLinkTakesOnlyWhatIsForTheNode(t *testing.T) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Close(fds[1])
	defer unix.Close(fds[0])
	s := settings("192.0.2.1:1")
	l, err := newLink(socket(fds[0]), newCores(1, nil, nil), newLookout(), s.Spec, newPeers(s, nil))
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	for to, want := range map[string]bool{"10.97.0.10": true, "10.244.0.7": true, "10.244.1.7": false, "10.97.0.2": false, "192.0.2.5": false} {
		header := append([]byte{0: 0x45, 3: 20, 15: 0}, netip.MustParseAddr(to).AsSlice()...)
		if _, err := l.Write([][]byte{header}, 0); err != nil {
			t.Fatal(err)
		}
		if _, err := unix.Read(fds[1], make([]byte, 100)); (err == nil) != want {
			t.Errorf("reading a packet for %s gives %v", to, err)
		}
	}
}

func TestProbesFindTheMTU(t *testing.T) {
	p, now := &path{to: at("192.0.2.1:1"), route: route{mtu: 9000}}, time.Unix(1e9, 0)
	p.mtu.Store(safeMTU)
	for _, step := range []struct{ passes, want int }{{1500, 1500}, {1410, 1400}, {0, 1400}, {9000, 9000}} {
		now = now.Add(probeEvery)
		p.busy.Store(true)
		for _, probe := range p.probes(now) {
			if len(probe)+28 <= step.passes {
				p.echoed(probe[:probeHeaderSize])
			}
		}
		if early := p.probes(now.Add(tendEvery)); len(early) != 0 || int(p.mtu.Load()) != step.want {
			t.Errorf("where %d bytes pass, the MTU is %d, with %d more probes; want %d", step.passes, p.mtu.Load(), len(early), step.want)
		}
	}
	if idle := p.probes(now.Add(time.Hour)); len(idle) != 0 {
		t.Errorf("an idle path gets %d probes", len(idle))
	}
}

func TestVetting(t *testing.T) {
	s := settings("192.0.2.1:1")
	self, other := member.Member{Name: "self", MeshKey: s.Mesh.PrivateKey.Public()}, member.Member{Name: "other", Index: 1, MeshKey: member.Key{2}}
	for name, m := range map[string]member.Member{
		"a taken index":     {Index: 1, MeshKey: member.Key{3}},
		"a taken key":       {Index: 2, MeshKey: other.MeshKey},
		"this node's index": {Index: 0, MeshKey: member.Key{3}},
		"this node's key":   {Index: 2, MeshKey: self.MeshKey},
		"no key":            {Index: 2},
		"no pod range":      {Index: 256, MeshKey: member.Key{3}},
		"a negative index":  {Index: -6, MeshKey: member.Key{3}},
		"an escape":         {Index: 2, MeshKey: member.Key{3}, Name: "\x1b[2J"},
	} {
		if got := s.vet([]member.Member{other, m, self}); !slices.Equal(got, []member.Member{self, other}) {
			t.Errorf("with %s: got %v", name, got)
		}
	}
	for own, endpoints := range map[string]map[string]bool{
		"192.0.2.1:1": {
			"192.0.2.2:1": true, "[2001:db8::1]:1": true, "192.0.2.2:0": false, "127.0.0.1:1": false, "[::ffff:127.0.0.1]:1": false,
			"0.0.0.0:1": false, "[::1]:1": false, "169.254.0.1:1": false, "[fe80::1%eth0]:1": false, "224.0.0.1:1": false,
		},
		"127.0.0.1:1": {"127.0.0.1:2": true, "192.0.2.2:1": true, "169.254.0.1:1": false},
	} {
		for endpoint, want := range endpoints {
			other.Endpoint, other.API = at(endpoint), at(endpoint)
			if got := settings(own).vet([]member.Member{other})[0]; got.Endpoint.IsValid() != want || got.API.IsValid() != want {
				t.Errorf("from %s, %s gives %v", own, endpoint, got)
			}
		}
	}
}

func TestListIsWholeAndBounded(t *testing.T) {
	for text, want := range map[string]string{
		"[{},": "unexpected EOF",
		"[" + strings.Repeat("{},", MaxMembers) + "{}]":   "over 1024 members",
		`[{"name":"` + strings.Repeat("x", 1<<20) + `"}]`: "too large",
	} {
		node, host := net.Pipe()
		go func() {
			_, _ = io.WriteString(node, text) // The mesh may hang up before the end.
			node.Close()
		}()
		if err := answer(host, nil); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.20q: got %v, want %q", text, err, want)
		}
	}
}

func FuzzMembers(f *testing.F) {
	seed, _ := json.Marshal([]member.Member{{Name: "a", Index: 1, MeshKey: member.Key{2}, Endpoint: at("192.0.2.2:1"), API: at("192.0.2.2:2")}})
	f.Add(seed)
	s := settings("192.0.2.1:1")
	f.Fuzz(func(t *testing.T, request []byte) {
		members, _ := member.MeshCall.Request.Read(bytes.NewReader(request))
		members = s.vet(members)
		for _, m := range members {
			if a := m.Endpoint.Addr(); a.IsLoopback() || a.IsLinkLocalUnicast() || !s.Spec.Addresses.IPv4.Pods.Contains(rangesOf(s.Spec, m.Index)[1].Addr()) {
				t.Errorf("%v passed", m)
			}
		}
		// The next start must be able to read the file.
		var read []member.Member
		if file, err := json.Marshal(members); err != nil || json.Unmarshal(file, &read) != nil {
			t.Errorf("%v cannot be kept", members)
		}
	})
}

func TestCalls(t *testing.T) {
	announced, heard, now := at("192.0.2.2:1"), at("192.0.2.3:1"), time.Unix(1e9, 0)
	p := &peer{Member: member.Member{Endpoint: announced}, due: now}
	expect := func(when string, source netip.Addr, want netip.AddrPort) {
		t.Helper()
		if to, _ := p.review(now, source); to != want {
			t.Fatalf("%s: called %s, want %s", when, to, want)
		}
	}
	home, away, nobody := netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.9"), netip.AddrPort{}
	expect("at first", home, announced)
	expect("at once", home, nobody)
	now = now.Add(2 * firstPause)
	expect("with no answer", home, announced)
	p.session = session{heard, now.Add(time.Millisecond)}
	now = now.Add(time.Minute)
	expect("with a session", home, nobody)
	expect("after a move", away, heard)
	now = now.Add(2 * firstPause)
	expect("with no answer there", away, announced)
	p.session = session{heard, now.Add(time.Millisecond)}
	expect("with a session again", away, nobody)
	now = now.Add(time.Hour)
	expect("after a long silence", away, heard)
}
