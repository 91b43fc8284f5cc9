package login

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"
)

func newCA(t testing.TB) []byte {
	public, private, _ := ed25519.GenerateKey(nil)
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{}, &x509.Certificate{}, public, private)
	if err != nil {
		t.Fatal(err)
	}
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
}

func TestALoginEndsWithItsTimeAndItsAuthority(t *testing.T) {
	now, old, next := time.Now(), newCA(t), newCA(t)
	made, token := New("bob.b@lab", []string{"a", "b"}, now.Add(time.Hour), old)
	l, ok := FromRecord(Prefix+made.Name, made.Annotations())
	if name, _ := NameIn(token); !ok || name != "bob.b@lab" || !l.Accepts(token) || !slices.Equal(l.UserGroups(), []string{"kelp:logins", "kelp:logins:a", "kelp:logins:b"}) {
		t.Fatalf("read %+v, %v, and the name %q", l, ok, name)
	}
	if !l.Valid(now, old) || !l.Valid(now, slices.Concat(next, old)) {
		t.Error("it does not work while its authority is trusted")
	}
	if l.Valid(now, next) || l.Valid(now, nil) || l.Valid(now.Add(time.Hour), old) {
		t.Error("it outlasts its authority or its time")
	}
	if again, other := New(l.Name, nil, l.Expires, old); again.User() == l.User() || l.Accepts(other) {
		t.Error("a later login of that name passes for it")
	}
}

func TestRecordsThatAreNoLogin(t *testing.T) {
	l, _ := New("bob", nil, time.Now(), newCA(t))
	for _, name := range []string{"bob", Prefix, Prefix + "system:node:x", Prefix + "a\x1b[2J"} {
		if _, ok := FromRecord(name, l.Annotations()); ok {
			t.Errorf("%q is a login", name)
		}
	}
	for key, value := range map[string]string{hashAnnotation: "ab", expiresAnnotation: "", groupsAnnotation: "a,system:masters"} {
		annotations := maps.Clone(l.Annotations())
		annotations[key] = value
		if _, ok := FromRecord(Prefix+"bob", annotations); ok {
			t.Errorf("a record with %s=%q is a login", key, value)
		}
	}
}

func FuzzNameIn(f *testing.F) {
	for _, token := range []string{"", "kelp-login.", "kelp-login.bob", "kelp-login.a.b.c", "abcdef.0123456789abcdef"} {
		f.Add(token)
	}
	f.Fuzz(func(t *testing.T, token string) {
		if name, ok := NameIn(token); ok && !strings.HasPrefix(token, tokenPrefix+name) {
			t.Errorf("%q names %q", token, name)
		}
	})
}
