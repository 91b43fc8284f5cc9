package pki

import (
	"crypto/x509"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/member"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
)

func TestCredentialsOfMembers(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	folder := func() *os.Root {
		root, err := os.OpenRoot(t.TempDir())
		must(err)
		t.Cleanup(func() { root.Close() })
		return root
	}
	addresses, err := addrs.Choose(addrs.Plan{}, nil)
	must(err)
	at := netip.MustParseAddrPort("192.0.2.1:20000")
	first, now := folder(), time.Now()
	credentials, err := Ensure(first, &plan.Node{Cluster: "kelp", Name: "kelp", Addresses: addresses, Member: &member.Member{Endpoint: at, API: at}}, now)
	must(err)
	key := MemberKey(member.NewKey())
	fetch := func(data *os.Root, n *plan.Node, now time.Time) Files {
		t.Helper()
		files, err := Grant(first, addresses, *n.Member, key.Public(), now)
		must(err)
		paths, urgent := Wanted(data, n, now)
		if !urgent {
			t.Errorf("at %v, %s can do without %q", now, n.Name, paths)
		}
		must(Accept(data, files, paths, key))
		if paths, _ := Wanted(data, n, now); len(paths) > 0 {
			t.Errorf("%s still wants %q", n.Name, paths)
		}
		return files
	}

	// With this name in its certificate, it could pass for the API server.
	worker := &plan.Node{Name: "kubernetes", Index: 1, Role: plan.Worker, Addresses: addresses, Member: &member.Member{Name: "kubernetes", Index: 1}}
	data := folder()
	for path, content := range fetch(data, worker, now) {
		cert, err := x509.ParseCertificate(findBlock(content, certBlock))
		must(err)
		if strings.Contains(string(content), "PRIVATE KEY") || len(cert.DNSNames) > 0 || path != nodefs.CACert && MemberName(cert) != worker.Name {
			t.Errorf("%s has a key, or the names %q, or does not depend on membership: %s", path, cert.DNSNames, cert.Subject)
		}
	}
	if paths, urgent := Wanted(data, worker, now.Add(leafLife*2/3)); len(paths) == 0 || urgent {
		t.Errorf("late in their life: %q, urgent: %v", paths, urgent)
	}
	fetch(data, worker, now.Add(2*leafLife))

	server := &plan.Node{Cluster: "kelp", Name: "second", Index: 2, Addresses: addresses, Member: &member.Member{Endpoint: at, API: at}}
	data = folder()
	fetch(data, server, now)
	theirs, err := Ensure(data, server, now)
	if must(err); string(theirs.CA) != string(credentials.CA) {
		t.Error("the second control-plane node has another authority")
	}
}
