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

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/member"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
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
	return fixture{t, data, &plan.Node{Cluster: "c", Name: "n", Addresses: addresses, Folder: plan.Folder{Name: "c", Data: data.Name()}}}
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

func (f fixture) verify(id nodefs.Identity, ca []byte, name string, now time.Time) error {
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
		id    nodefs.Identity
		name  string
		valid bool
	}{
		{nodefs.APIServer, "127.0.0.1", true}, {nodefs.APIServer, "10.96.0.1", true}, {nodefs.APIServer, "kubernetes.default.svc", true},
		{nodefs.KubeletServer, "10.97.0.10", true}, {nodefs.KubeletServer, "10.96.0.1", false}, {nodefs.APIServer, "", false},
		{nodefs.Kubelet, "", true}, {nodefs.Admin, "", true}, {nodefs.FrontProxyClient, "", false},
	} {
		if err := f.verify(c.id, ca, c.name, birth); (err == nil) != c.valid {
			t.Errorf("%s as %q: %v", c.id, c.name, err)
		}
	}
	if err := f.verify(nodefs.FrontProxyClient, f.read(nodefs.FrontProxyCACert), "", birth); err != nil {
		t.Error(err)
	}
	_ = fs.WalkDir(f.data.FS(), relative(nodefs.PKI), func(path string, entry fs.DirEntry, _ error) error {
		if info, _ := entry.Info(); info.Mode().Perm()&0o077 != 0 {
			t.Errorf("%s has mode %v", path, info.Mode())
		}
		return nil
	})
}

func TestRenewal(t *testing.T) {
	f := newFixture(t)
	first := f.ensure(birth)
	keys := append(f.read(nodefs.ServiceAccountKey), f.read(nodefs.EncryptionKey)...)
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
			if err := f.verify(nodefs.APIServer, ca, "localhost", now); err != nil {
				t.Errorf("at %s: %v", now, err)
			}
		}
		last = next
	}
	late := birth.AddDate(20, 0, 0)
	if err := f.verify(nodefs.Admin, f.ensure(late).CA, "", late); err != nil {
		t.Errorf("after the authority expired: %v", err)
	}
	if !bytes.Equal(keys, append(f.read(nodefs.ServiceAccountKey), f.read(nodefs.EncryptionKey)...)) {
		t.Error("a lasting key was replaced")
	}
}

func TestANewNameIsAddedAtOnce(t *testing.T) {
	f := newFixture(t)
	f.ensure(birth)
	f.node.Config.APIServer.Names = []string{"api.example"}
	if err := f.verify(nodefs.APIServer, f.ensure(birth).CA, "api.example", birth); err != nil {
		t.Error(err)
	}
}

func TestDamagedKeysAreNeverReplaced(t *testing.T) {
	for _, path := range []string{nodefs.CAKey, nodefs.ServiceAccountKey, nodefs.EncryptionKey} {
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
	for _, path := range []string{nodefs.CAKey, nodefs.ServiceAccountKey, nodefs.EncryptionKey} {
		f := newFixture(t)
		first := f.ensure(birth)
		if err := f.data.Remove(relative(path)); err != nil {
			t.Fatal(err)
		}
		f.node.WasUp = true
		_, err := Ensure(f.data, f.node, birth)
		if err == nil || !strings.Contains(err.Error(), filepath.Base(path)+" is missing") || f.read(path) != nil || !bytes.Equal(f.read(nodefs.CACert), first.CA) {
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
	paths, files := []string{nodefs.CAKey, nodefs.ServiceAccountKey, nodefs.EncryptionKey, nodefs.FrontProxyCAKey}, Files{}
	for _, path := range paths {
		files[path] = old.read(path)
	}
	if err := Accept(f.data, files, paths, nil); err != nil {
		t.Fatal(err)
	}
	address := netip.MustParseAddrPort("192.0.2.1:6443")
	f.node.WasUp, f.node.Member = true, &member.Member{Endpoint: address, API: address}
	f.ensure(birth)
	if err := errors.Join(f.verify(nodefs.Admin, first.CA, "", birth), f.verify(nodefs.EtcdPeer, f.read(nodefs.EtcdCACert), "", birth)); err != nil {
		t.Error(err)
	}
}

func TestEveryFileHealsOrIsNamed(t *testing.T) {
	f := newFixture(t)
	address := netip.MustParseAddrPort("192.0.2.1:6443")
	f.node.Member = &member.Member{Endpoint: address, API: address}
	first := f.ensure(birth)
	etcdCA, frontProxyCA := f.read(nodefs.EtcdCACert), f.read(nodefs.FrontProxyCACert)
	f.node.WasUp = true
	entries, err := fs.ReadDir(f.data.FS(), relative(nodefs.PKI))
	if err != nil {
		t.Fatal(err)
	}
	for _, entry := range entries {
		path := nodefs.PKI + "/" + entry.Name()
		onHost, whole := f.node.Folder.OnHost(path), f.read(path)
		for damage, do := range map[string]func() error{
			"missing":   func() error { return os.Remove(onHost) },
			"empty":     func() error { return os.Truncate(onHost, 0) },
			"cut short": func() error { return os.Truncate(onHost, int64(len(whole)*3/4)) },
		} {
			if err := do(); err != nil {
				t.Fatal(err)
			}
			left, isKey := f.read(path), strings.HasSuffix(path, ".key")
			// A node that has joined asks the others.
			if wanted, urgent := Wanted(f.data, f.node, birth); urgent != isKey || isKey && wanted[0] != path {
				t.Errorf("%s is %s, and a joined node wants %q, urgently: %v", path, damage, wanted, urgent)
			}
			_, err := Ensure(f.data, f.node, birth)
			if !isKey {
				err = errors.Join(err, f.verify(nodefs.Admin, first.CA, "", birth), f.verify(nodefs.EtcdPeer, etcdCA, "", birth), f.verify(nodefs.FrontProxyClient, frontProxyCA, "", birth))
				if err != nil || DER(f.read(path)) == nil || bytes.Equal(f.read(path), left) {
					t.Errorf("%s is %s, and does not heal: %v", path, damage, err)
				}
			} else if err == nil || !strings.Contains(err.Error(), onHost) || !strings.Contains(err.Error(), "backup") || !bytes.Equal(f.read(path), left) {
				t.Errorf("%s is %s: %v", path, damage, err)
			}
			if err := os.WriteFile(onHost, whole, 0o600); err != nil {
				t.Fatal(err)
			}
		}
	}
	other := newFixture(t)
	other.ensure(birth)
	if err := f.data.WriteFile(relative(nodefs.CAKey), other.read(nodefs.CAKey), 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := Ensure(f.data, f.node, birth); err == nil {
		t.Error("another authority's key passes")
	}
}

func TestAnAuthorityIsKnownByItsKey(t *testing.T) {
	f := newFixture(t)
	first, renewed, other := f.ensure(birth).CA, f.ensure(birth.AddDate(6, 0, 0)).CA, newFixture(t).ensure(birth).CA
	if bytes.Equal(first, renewed) || !SameCluster(DER(first), DER(renewed)) {
		t.Error("a renewed authority is taken for another")
	}
	if SameCluster(DER(first), DER(other)) || SameCluster(DER(first), nil) || SameCluster(nil, nil) {
		t.Error("another authority, or none, is taken for the same")
	}
}

func TestNothingPlantedReachesTheHost(t *testing.T) {
	f := newFixture(t)
	first := f.ensure(birth)
	outside := filepath.Join(t.TempDir(), "outside")
	if err := errors.Join(
		f.data.WriteFile(relative(nodefs.CACert), append(bytes.Clone(first.CA), "exec: evil"...), 0o600),
		f.data.Remove(relative(nodefs.Admin.File())),
		f.data.Symlink(outside, relative(nodefs.Admin.File())),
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
