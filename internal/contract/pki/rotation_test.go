package pki

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"kelp/internal/contract/member"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/rotation"
)

func (f fixture) must(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

func (f fixture) beginRotation() *Rotation {
	f.Helper()
	keys, err := NewKeys(f.data, birth)
	f.must(err)
	r, err := NewRotation(f.data, keys)
	f.must(err)
	return r
}

func (f fixture) enter(r *Rotation, stage rotation.Stage) Credentials {
	f.Helper()
	r.Stage = stage
	f.must(errors.Join(r.Save(f.data), r.Apply(f.data)))
	return f.ensure(birth)
}

func (f fixture) rotate() Credentials {
	f.Helper()
	c := f.enter(f.beginRotation(), rotation.Drop)
	f.must(EndRotation(f.data))
	return c
}

// accepts reports whether whoever has the authorities accepts the certificate, with those that follow it.
func accepts(authorities, chain []byte, now time.Time) bool {
	options := x509.VerifyOptions{Roots: x509.NewCertPool(), Intermediates: x509.NewCertPool(), CurrentTime: now, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageAny}}
	options.Roots.AppendCertsFromPEM(authorities)
	options.Intermediates.AppendCertsFromPEM(chain)
	_, err := certificates(chain)[0].Verify(options)
	return err == nil
}

func newSharedFixture(t *testing.T) fixture {
	f := newFixture(t)
	address := netip.MustParseAddrPort("192.0.2.1:1")
	f.node.Member = &member.Member{Endpoint: address, API: address}
	return f
}

func TestNodesOneStageApartAcceptEachOther(t *testing.T) {
	f := newSharedFixture(t)
	f.ensure(birth)
	f.node.WasUp = true
	issuers := map[string]string{
		nodefs.Admin.File(): nodefs.CACert, nodefs.KubeletServer.File(): nodefs.CACert,
		nodefs.FrontProxyClient.File(): nodefs.FrontProxyCACert, nodefs.EtcdPeer.File(): nodefs.EtcdCACert,
	}
	files := func() Files {
		all := Files{}
		for leaf, ca := range issuers {
			all[leaf], all[ca] = f.read(leaf), f.read(ca)
		}
		return all
	}
	first, r := files(), f.beginRotation()
	before := first
	for stage := rotation.Trust; stage <= rotation.Drop; stage++ {
		f.enter(r, stage)
		now := files()
		for leaf, ca := range issuers {
			if !accepts(now[ca], before[leaf], birth) || !accepts(before[ca], now[leaf], birth) {
				t.Errorf("%s does not work between stage %d and the one before", leaf, stage)
			}
			if accepts(now[ca], first[leaf], birth) != (stage < rotation.Drop) {
				t.Errorf("the old %s is judged wrongly at stage %d", leaf, stage)
			}
		}
		before = now
	}
	for _, path := range sharedKeys {
		if bytes.Equal(f.read(path), r.Old[path]) {
			t.Errorf("%s is as it was", path)
		}
	}
}

func TestAClusterKeepsItsIDAndServesProgramsWithAnEarlierAuthority(t *testing.T) {
	f := newFixture(t)
	first := f.ensure(birth)
	second, third := f.rotate(), f.rotate()
	if !SameCluster(DER(first.CA), DER(third.CA)) || SameCluster(DER(third.CA), DER(newFixture(t).ensure(birth).CA)) {
		t.Error("the ID does not tell the cluster")
	}
	// Neither the loss of the certificate nor its renewal changes that.
	f.must(f.data.Remove(relative(nodefs.CACert)))
	for _, now := range []time.Time{birth, birth.Add(6 * year)} {
		if c := f.ensure(now); !SameCluster(DER(first.CA), DER(c.CA)) {
			t.Errorf("another cluster at %s", now)
		}
		for i, c := range []Credentials{first, second, third} {
			if !accepts(c.CA, f.read(nodefs.APIServer.File()), now) {
				t.Errorf("authority %d does not lead to the API server at %s", i, now)
			}
		}
	}
	if accepts(third.CA, slices.Concat(second.Cert, f.read(nodefs.CAKey)), birth) {
		t.Error("an endorsement vouches for an old certificate")
	}
	// The controller manager reads the key in this way.
	_, err := tls.X509KeyPair(f.read(nodefs.CACert), f.read(nodefs.CAKey))
	f.must(err)
}

func TestNoKeysAreGrantedDuringARotation(t *testing.T) {
	f := newSharedFixture(t)
	f.ensure(birth)
	f.enter(f.beginRotation(), rotation.Sign)
	key := MemberKey(member.NewKey()).Public()
	if _, err := Grant(f.data, f.node.Addresses, *f.node.Member, key, birth); !errors.Is(err, ErrRotating) {
		t.Errorf("a control-plane node: %v", err)
	}
	_, err := Grant(f.data, f.node.Addresses, member.Member{Name: "w", Index: 1}, key, birth)
	f.must(err)
}

// Users have such a file on disk and in snapshots. The fixture must never be edited.
func TestAStoredRotationOpens(t *testing.T) {
	stored, err := os.ReadFile("testdata/rotation.json")
	f := newFixture(t)
	f.must(errors.Join(err, store{data: f.data}.makeFolder(), f.data.WriteFile(relative(nodefs.Rotation), stored, 0o600)))
	r, err := ReadRotation(f.data)
	f.must(err)
	f.must(r.Apply(f.data))
	p := r.Progress()
	if c := f.ensure(birth); p.Stage != rotation.Sign || !slices.Equal(Fingerprints(c.CA), []string{p.To, p.From}) || ClusterID(DER(c.CA)) != p.From[:idLength] {
		t.Errorf("%+v has the authorities %s", p, c.CA)
	}
	if keys := r.Accepted(nodefs.EncryptionKey); len(keys) != 2 || !bytes.Equal(keys[0], f.read(nodefs.EncryptionKey)) {
		t.Errorf("the encryption keys are %q", keys)
	}
	for _, damaged := range []string{"", "{}", `{"stage": 2}`, string(stored[:len(stored)/2])} {
		f.must(f.data.WriteFile(relative(nodefs.Rotation), []byte(damaged), 0o600))
		if _, err := ReadRotation(f.data); err == nil || !strings.Contains(err.Error(), "rotation.json is damaged") {
			t.Errorf("%.20q: %v", damaged, err)
		}
	}
}
