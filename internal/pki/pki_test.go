package pki

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"kelp/internal/layout"
	"kelp/internal/member"
	"kelp/internal/net/addrs"
	"kelp/internal/plan"
)

var birth = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)

type fixture struct {
	*testing.T
	data *os.Root
	node *plan.Node
}

func newFixture(t *testing.T) fixture {
	data, err := os.OpenRoot(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { data.Close() })
	addresses, _ := addrs.Choose(addrs.Plan{}, nil)
	return fixture{t, data, &plan.Node{Cluster: "c", Name: "n", Addresses: addresses}}
}

func (f fixture) ensure(now time.Time) Credentials {
	f.Helper()
	c, err := Ensure(f.data, f.node, now)
	if err != nil {
		f.Fatal(err)
	}
	return c
}

func (f fixture) read(path string) []byte {
	text, _ := f.data.ReadFile(relative(path))
	return text
}

func (f fixture) verify(id layout.Identity, ca []byte, name string, now time.Time) error {
	pair, err := tls.X509KeyPair(f.read(id.File()), f.read(id.File()))
	if err != nil {
		return err
	}
	options := x509.VerifyOptions{Roots: x509.NewCertPool(), DNSName: name, CurrentTime: now}
	if name == "" {
		options.KeyUsages = []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}
	}
	options.Roots.AppendCertsFromPEM(ca)
	_, err = pair.Leaf.Verify(options)
	return err
}

func TestCertificatesServeOnlyTheirPurpose(t *testing.T) {
	f := newFixture(t)
	ca := f.ensure(birth).CA
	for _, c := range []struct {
		id    layout.Identity
		name  string
		valid bool
	}{
		{layout.APIServer, "127.0.0.1", true}, {layout.APIServer, "10.96.0.1", true}, {layout.APIServer, "kubernetes.default.svc", true},
		{layout.KubeletServer, "10.97.0.10", true}, {layout.KubeletServer, "10.96.0.1", false}, {layout.APIServer, "", false},
		{layout.Kubelet, "", true}, {layout.Admin, "", true}, {layout.FrontProxyClient, "", false},
	} {
		if err := f.verify(c.id, ca, c.name, birth); (err == nil) != c.valid {
			t.Errorf("%s as %q: %v", c.id, c.name, err)
		}
	}
	if err := f.verify(layout.FrontProxyClient, f.read(layout.FrontProxyCACert), "", birth); err != nil {
		t.Error(err)
	}
	_ = fs.WalkDir(f.data.FS(), relative(layout.PKI), func(path string, entry fs.DirEntry, _ error) error {
		if info, _ := entry.Info(); info.Mode().Perm()&0o077 != 0 {
			t.Errorf("%s has mode %v", path, info.Mode())
		}
		return nil
	})
}

func TestRenewal(t *testing.T) {
	f := newFixture(t)
	first := f.ensure(birth)
	keys := append(f.read(layout.ServiceAccountKey), f.read(layout.EncryptionKey)...)
	if again := f.ensure(birth.AddDate(0, 5, 0)); !bytes.Equal(again.Cert, first.Cert) {
		t.Error("renewed in the first half of its life")
	}
	last := first
	// Half a life, long asleep, the authority's half life, and a clock set back.
	for _, now := range []time.Time{birth.AddDate(0, 7, 0), birth.AddDate(3, 0, 0), birth.AddDate(6, 0, 0), birth.AddDate(1, 0, 0)} {
		next := f.ensure(now)
		if bytes.Equal(next.Cert, last.Cert) {
			t.Errorf("not renewed at %s", now)
		}
		for _, ca := range [][]byte{first.CA, next.CA} {
			if err := f.verify(layout.APIServer, ca, "localhost", now); err != nil {
				t.Errorf("at %s: %v", now, err)
			}
		}
		last = next
	}
	late := birth.AddDate(20, 0, 0)
	if err := f.verify(layout.Admin, f.ensure(late).CA, "", late); err != nil {
		t.Errorf("after the authority expired: %v", err)
	}
	if !bytes.Equal(keys, append(f.read(layout.ServiceAccountKey), f.read(layout.EncryptionKey)...)) {
		t.Error("a lasting key was replaced")
	}
}

func TestANewNameIsAddedAtOnce(t *testing.T) {
	f := newFixture(t)
	f.ensure(birth)
	f.node.Config.APIServer.Names = []string{"api.example"}
	if err := f.verify(layout.APIServer, f.ensure(birth).CA, "api.example", birth); err != nil {
		t.Error(err)
	}
}

func TestDamagedKeysAreNeverReplaced(t *testing.T) {
	for _, path := range []string{layout.CAKey, layout.ServiceAccountKey, layout.EncryptionKey} {
		f := newFixture(t)
		f.ensure(birth)
		if err := f.data.WriteFile(relative(path), []byte("junk"), 0o600); err != nil {
			t.Fatal(err)
		}
		if _, err := Ensure(f.data, f.node, birth); err == nil || !strings.Contains(err.Error(), filepath.Base(path)) || string(f.read(path)) != "junk" {
			t.Errorf("%s: %v", path, err)
		}
	}
}

func TestALostKeyIsMadeAnewOnlyBeforeTheClusterHasBeenUp(t *testing.T) {
	for _, path := range []string{layout.CAKey, layout.ServiceAccountKey, layout.EncryptionKey} {
		f := newFixture(t)
		first := f.ensure(birth)
		if err := f.data.Remove(relative(path)); err != nil {
			t.Fatal(err)
		}
		f.node.WasUp = true
		_, err := Ensure(f.data, f.node, birth)
		if err == nil || !strings.Contains(err.Error(), filepath.Base(path)+" is missing") || f.read(path) != nil || !bytes.Equal(f.read(layout.CACert), first.CA) {
			t.Errorf("without %s: %v", path, err)
		}
		f.node.WasUp = false
		if f.ensure(birth); f.read(path) == nil {
			t.Errorf("a first start did not make %s", path)
		}
	}
}

func TestAllElseIsMadeForAClusterThatHasBeenUp(t *testing.T) {
	old, f := newFixture(t), newFixture(t)
	first := old.ensure(birth)
	paths, files := []string{layout.CAKey, layout.ServiceAccountKey, layout.EncryptionKey}, Files{}
	for _, path := range paths {
		files[path] = old.read(path)
	}
	if err := Accept(f.data, files, paths, nil); err != nil {
		t.Fatal(err)
	}
	address := netip.MustParseAddrPort("192.0.2.1:6443")
	f.node.WasUp, f.node.Member = true, &member.Member{Endpoint: address, API: address}
	f.ensure(birth)
	if err := errors.Join(f.verify(layout.Admin, first.CA, "", birth), f.verify(layout.EtcdPeer, f.read(layout.EtcdCACert), "", birth)); err != nil {
		t.Error(err)
	}
}

func TestAnAuthorityIsKnownByItsKey(t *testing.T) {
	f := newFixture(t)
	first, renewed, other := f.ensure(birth).CA, f.ensure(birth.AddDate(6, 0, 0)).CA, newFixture(t).ensure(birth).CA
	if bytes.Equal(first, renewed) || !SameAuthority(DER(first), DER(renewed)) {
		t.Error("a renewed authority is taken for another")
	}
	if SameAuthority(DER(first), DER(other)) || SameAuthority(DER(first), nil) || SameAuthority(nil, nil) {
		t.Error("another authority, or none, is taken for the same")
	}
}

func TestNothingPlantedReachesTheHost(t *testing.T) {
	f := newFixture(t)
	first := f.ensure(birth)
	outside := filepath.Join(t.TempDir(), "outside")
	if err := errors.Join(
		f.data.WriteFile(relative(layout.CACert), append(bytes.Clone(first.CA), "exec: evil"...), 0o600),
		f.data.Remove(relative(layout.Admin.File())),
		f.data.Symlink(outside, relative(layout.Admin.File())),
	); err != nil {
		t.Fatal(err)
	}
	if got := f.ensure(birth); !bytes.Equal(got.CA, first.CA) {
		t.Errorf("the CA came back as %q", got.CA)
	}
	if _, err := os.Stat(outside); err == nil {
		t.Error("wrote through a link")
	}
}
