package join

import (
	"math/rand/v2"
	"net/netip"
	"reflect"
	"strings"
	"testing"
	"time"
)

func sampleToken(t testing.TB) Token {
	return Token{
		Servers: []netip.AddrPort{netip.MustParseAddrPort("192.0.2.1:20000"), netip.MustParseAddrPort("[2001:db8::1]:6443")},
		CA:      newAuthority(t).ca, Bearer: "abcdef.0123456789abcdef", Expires: time.Now().Add(time.Hour).UTC().Truncate(time.Second),
	}
}

func TestATokenSurvivesOrdinaryHandling(t *testing.T) {
	want := sampleToken(t)
	text := want.Text()
	for name, file := range map[string]string{
		"bare":     text,
		"Windows":  "\ufeff" + text + "\r\n",
		"comments": "# from ann\n\n  " + text + " # for the lab\n\n",
		"old Mac":  "# note\r" + text + "\r",
		"wrapped":  text[:72] + "\n" + text[72:144] + "\r\n\t" + text[144:],
	} {
		if got, err := ReadToken(strings.NewReader(file)); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: %+v, %v", name, got, err)
		}
	}
}

func TestABadTokenIsNamedAndNotRepeated(t *testing.T) {
	text := sampleToken(t).Text()
	wantFault := func(file, want string) {
		t.Helper()
		_, err := ReadToken(strings.NewReader(file))
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), text[20:30]) {
			t.Fatalf("%.40q, %d bytes: %v, want %q", file, len(file), err, want)
		}
	}
	for size := 1; size < len(text); size++ {
		wantFault(text[:size], "truncated")
	}
	random := rand.New(rand.NewPCG(1, 2))
	for range 1000 {
		changed, i := []byte(text), len(tokenPrefix)+random.IntN(strings.LastIndex(text, ".")-len(tokenPrefix))
		if changed[i] = byte('A' + random.IntN(26)); string(changed) != text {
			wantFault(string(changed), "damaged")
		}
	}
	wantFault("# nothing\n", "no token")
	wantFault("abcdef.0123456789abcdef", "not a kelp token")
	wantFault("kelp2"+text[5:], "newer kelp")
	wantFault(text+"\n"+text, "more than one")
	wantFault(Token{}.Text(), "not made by")
	wantFault(strings.Repeat("\n", maxTokenFile)+text, "over")
}

func FuzzReadToken(f *testing.F) {
	f.Add(sampleToken(f).Text())
	f.Fuzz(func(t *testing.T, file string) {
		token, err := ReadToken(strings.NewReader(file))
		if err != nil {
			return
		}
		if again, err := parseToken(token.Text()); err != nil || again.Text() != token.Text() {
			t.Errorf("%+v reads back as %+v, %v", token, again, err)
		}
	})
}
