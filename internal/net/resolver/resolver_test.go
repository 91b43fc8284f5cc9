package resolver

import (
	"fmt"
	"net"
	"net/netip"
	"testing"

	"golang.org/x/net/dns/dnsmessage"

	"kelp/internal/net/resolvconf"
)

func TestParseServers(t *testing.T) {
	for text, want := range map[string]string{
		"": "[127.0.0.1:53]",
		"nameserver\nnameserver x\nnameserver ::1\nnameserver ::2\nnameserver ::3\nnameserver ::4\n": "[[::1]:53 [::2]:53 [::3]:53]",
	} {
		if got := fmt.Sprint(serversOf(resolvconf.Parse(text))); got != want {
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
		f := Forwarder{Servers: func() []netip.AddrPort { return c.servers }}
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
			if failure := q.empty(dnsmessage.RCodeServerFailure, false); !q.answeredBy(failure) || !declines(failure) {
				t.Fatalf("%x is no failure for %x", failure, m)
			}
		}
	})
}
