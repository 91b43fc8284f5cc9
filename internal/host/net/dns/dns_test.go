package dns

import (
	"bytes"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/net/dns/dnsmessage"

	"kelp/internal/contract/addrs"
	"kelp/internal/host/net/resolvconf"
)

func TestParseServers(t *testing.T) {
	for text, want := range map[string]string{
		"": "[127.0.0.1:53]",
		"nameserver\nnameserver x\nnameserver ::1\nnameserver ::2\nnameserver ::3\nnameserver ::4\n": "[[::1]:53 [::2]:53 [::3]:53]",
	} {
		if got := fmt.Sprint(serversOf(resolvconf.Parse(text)).Addresses); got != want {
			t.Errorf("%q: got %s, want %s", text, got, want)
		}
	}
}

func message(header dnsmessage.Header, kind dnsmessage.Type) []byte {
	question := dnsmessage.Question{Name: dnsmessage.MustNewName("a.test."), Type: kind, Class: dnsmessage.ClassINET}
	packed, err := (&dnsmessage.Message{Header: header, Questions: []dnsmessage.Question{question}}).Pack()
	if err != nil {
		panic(err)
	}
	return packed
}

// server answers its first query with each of answers.
func server(t *testing.T, answers ...dnsmessage.Header) netip.AddrPort {
	conn, err := net.ListenUDP("udp", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	go func() {
		_, client, err := conn.ReadFrom(make([]byte, 512))
		for i := 0; err == nil && i < len(answers); i++ {
			_, err = conn.WriteTo(message(answers[i], dnsmessage.TypeA), client)
		}
	}()
	return conn.LocalAddr().(*net.UDPAddr).AddrPort()
}

func TestResolveMovesOn(t *testing.T) {
	answer := func(id uint16, code dnsmessage.RCode) dnsmessage.Header {
		return dnsmessage.Header{ID: id, Response: true, RCode: code}
	}
	missing, refused := answer(7, dnsmessage.RCodeNameError), answer(7, dnsmessage.RCodeRefused)
	q, _ := parseQuery(message(dnsmessage.Header{ID: 7}, dnsmessage.TypeA))
	for name, c := range map[string]struct {
		servers []netip.AddrPort
		want    dnsmessage.RCode
	}{
		"past silence":       {[]netip.AddrPort{server(t), server(t, missing)}, missing.RCode},
		"past a refusal":     {[]netip.AddrPort{server(t, refused), server(t, missing)}, missing.RCode},
		"past another's ID":  {[]netip.AddrPort{server(t, answer(8, dnsmessage.RCodeSuccess), missing)}, missing.RCode},
		"to the last answer": {[]netip.AddrPort{server(t, refused)}, refused.RCode},
		"to a failure":       {nil, dnsmessage.RCodeServerFailure},
	} {
		var got dnsmessage.Message
		f := Forwarder{Servers: func() Servers { return Servers{Addresses: c.servers} }, Hosts: &Hosts{}}
		if err := got.Unpack(f.resolve(t.Context(), "udp", q)); err != nil || got.RCode != c.want || got.ID != 7 {
			t.Errorf("%s: got %v, %v; want %v", name, got.Header, err, c.want)
		}
	}
}

func TestOnlyPlainQueriesPass(t *testing.T) {
	const update = 5
	for name, m := range map[string][]byte{
		"an answer":  message(dnsmessage.Header{Response: true}, dnsmessage.TypeA),
		"an update":  message(dnsmessage.Header{OpCode: update}, dnsmessage.TypeSOA),
		"a transfer": message(dnsmessage.Header{}, dnsmessage.TypeAXFR),
	} {
		if _, ok := parseQuery(m); ok {
			t.Errorf("%s passed", name)
		}
	}
}

func FuzzParseQuery(f *testing.F) {
	f.Add(message(dnsmessage.Header{ID: 7, RecursionDesired: true}, dnsmessage.TypeA))
	f.Fuzz(func(t *testing.T, m []byte) {
		if q, ok := parseQuery(m); ok {
			if answer := q.fitDatagram(q.answer(slices.Repeat([]netip.Addr{netip.IPv6Loopback()}, 50))); !q.answeredBy(answer) {
				t.Fatalf("%x is no answer to %x", answer, m)
			}
			if failure := q.empty(dnsmessage.RCodeServerFailure, false); !q.answeredBy(failure) || !declines(failure) {
				t.Fatalf("%x is no failure for %x", failure, m)
			}
		}
	})
}

func TestUseVCAsksByTCPAndTruncatesForUDP(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	q, _ := parseQuery(message(dnsmessage.Header{ID: 7}, dnsmessage.TypeA))
	large := q.answer(slices.Repeat([]netip.Addr{netip.MustParseAddr("192.0.2.1")}, 100))
	go func() {
		if conn, err := listener.Accept(); err == nil {
			defer conn.Close()
			_, _ = readFramed(conn)
			_ = writeFramed(conn, large)
		}
	}()
	servers := serversOf(resolvconf.Parse("options ndots:2 use-vc\noptions rotate\n"))
	servers.Addresses = []netip.AddrPort{listener.Addr().(*net.TCPAddr).AddrPort()}
	got := (&Forwarder{Servers: func() Servers { return servers }, Hosts: &Hosts{}}).resolve(t.Context(), "udp", q)
	var sent dnsmessage.Message
	if err := sent.Unpack(q.fitDatagram(got)); err != nil || !bytes.Equal(got, large) || !sent.Truncated {
		t.Errorf("got %d of %d bytes, and would send %v, %v", len(got), len(large), sent.Header, err)
	}
}

func TestHostsFollowsItsFile(t *testing.T) {
	h := &Hosts{Path: filepath.Join(t.TempDir(), "hosts"), Cluster: addrs.Plan{IPv4: addrs.Family{Nodes: netip.MustParsePrefix("10.3.0.0/24")}}}
	for _, step := range []struct {
		text string
		want map[string]string
	}{
		{"", map[string]string{"host.kelp.internal.": "[10.3.0.2] true", "db.": "[] false"}},
		{"\uFEFF127.0.0.1 localhost myreg.test\r\n::1 localhost six.test\r\n192.0.2.1\tDB db. # 192.0.2.9 gone\n2001:db8::1 db\n0.0.0.0 ads.test\nx y\n", map[string]string{
			"localhost.": "[127.0.0.1 ::1] true", "MyReg.test.": "[10.3.0.2] true", "six.test.": "[] true",
			"db.": "[192.0.2.1 2001:db8::1] true", "gone.": "[] false", "ads.test.": "[] false", "y.": "[] false",
		}},
		{"192.0.2.2 db host.kelp.internal", map[string]string{"db.": "[192.0.2.2] true", "myreg.test.": "[] false", "host.kelp.internal.": "[10.3.0.2] true"}},
	} {
		if step.text != "" {
			if err := os.WriteFile(h.Path, []byte(step.text), 0o600); err != nil {
				t.Fatal(err)
			}
		}
		for name, want := range step.want {
			if got := fmt.Sprint(h.lookUp(name)); got != want {
				t.Errorf("%s in %q: got %s, want %s", name, step.text, got, want)
			}
		}
	}
}
