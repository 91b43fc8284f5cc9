package membership

import (
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"encoding/pem"
	"fmt"
	mathrand "math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"

	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/member"
	"kelp/internal/contract/pki"
	"kelp/internal/contract/plan"
)

var somewhere = netip.MustParseAddrPort("192.0.2.1:20000")

func firstNode(t *testing.T) *plan.Node {
	addresses, err := addrs.Choose(addrs.Plan{IPv4: addrs.Family{Pods: netip.MustParsePrefix("10.244.0.0/21")}}, nil)
	if err != nil {
		t.Fatal(err)
	}
	return &plan.Node{Name: "kelp", Addresses: addresses, Member: &member.Member{Name: "kelp", MeshKey: member.Key{255}, Endpoint: somewhere, API: somewhere}}
}

func TestNoTwoMembersShareAnything(t *testing.T) {
	own, random := firstNode(t), mathrand.New(mathrand.NewPCG(3, 4))
	var nodes []corev1.Node
	most := 0
	for range 5000 {
		if len(nodes) > 0 && random.IntN(6) == 0 {
			i := random.IntN(len(nodes))
			nodes = slices.Delete(nodes, i, i+1)
		}
		joiner := member.Member{Name: fmt.Sprint("n", random.IntN(20)), Identity: fmt.Sprint(random.IntN(20)), MeshKey: member.Key{byte(random.IntN(20))}, Endpoint: somewhere}
		node, err := admit(own, joiner, nodes)
		if err != nil || node == nil {
			continue
		}
		nodes = append(nodes, *node)
		most = max(most, len(nodes))
		if again, err := admit(own, joiner, nodes); again != nil || err != nil {
			t.Fatalf("asking again gives %v, %v", again, err)
		}
		seen := map[string]bool{"10.244.0.0/24": true}
		for _, n := range nodes {
			m, _ := member.FromNode(n.Name, n.Annotations)
			for _, claim := range []string{m.Name, m.Identity, m.MeshKey.String(), n.Spec.PodCIDR} {
				if seen[claim] || !own.Addresses.IPv4.Pods.Overlaps(netip.MustParsePrefix(n.Spec.PodCIDR)) {
					t.Fatalf("%s has %s, with the pods %s", n.Name, claim, n.Spec.PodCIDR)
				}
				seen[claim] = true
			}
		}
	}
	if most != 7 {
		t.Errorf("at most %d nodes joined; there is room for 7", most)
	}
}

func TestWhatATokenMayAskFor(t *testing.T) {
	key := pki.MemberKey(member.NewKey())
	honest, _ := pki.KubeletRequest("one", key)
	other := func(r x509.CertificateRequest) []byte {
		der, _ := x509.CreateCertificateRequest(rand.Reader, &r, key)
		return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: der})
	}
	subject := func(group string, units ...string) pkix.Name {
		return pkix.Name{CommonName: "system:node:one", Organization: []string{group}, OrganizationalUnit: units}
	}
	for _, c := range []struct {
		name    string
		request []byte
		group   string
		api     netip.AddrPort
		want    string
	}{
		{"a worker", honest, member.WorkerTokens, netip.AddrPort{}, ""},
		{"a control-plane node", honest, member.ControlPlaneTokens, somewhere, ""},
		{"more than its token's role", honest, member.WorkerTokens, somewhere, "the token is for workers"},
		{"a certificate that outlives membership", other(x509.CertificateRequest{Subject: subject("system:nodes")}), member.WorkerTokens, netip.AddrPort{}, "not a request of kelp join"},
		{"another group", other(x509.CertificateRequest{Subject: subject("system:masters", "kelp:member:one")}), member.WorkerTokens, netip.AddrPort{}, "not a request of kelp join"},
		{"a server's name", other(x509.CertificateRequest{Subject: subject("system:nodes", "kelp:member:one"), DNSNames: []string{"kubernetes"}}), member.WorkerTokens, netip.AddrPort{}, "not a request of kelp join"},
	} {
		application, _ := json.Marshal(member.Application{MeshKey: member.Key{1}, Endpoint: somewhere, API: c.api})
		var r certificatesv1.CertificateSigningRequest
		r.Annotations = map[string]string{member.ApplicationAnnotation: string(application)}
		r.Spec.Request, r.Spec.Groups = c.request, []string{c.group}
		if _, err := applicant(&r); (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: %v, want %q", c.name, err, c.want)
		}
	}
}

func TestOnlyAVacantNodeIsTakenOver(t *testing.T) {
	own, joiner := firstNode(t), member.Member{Name: "db", Identity: "1", MeshKey: member.Key{1}, Endpoint: somewhere}
	var restored corev1.Node
	restored.Name, restored.Labels = "db", map[string]string{"rack": "b"}
	if _, err := admit(own, joiner, []corev1.Node{restored}); err == nil {
		t.Error("a Node that the user made was taken over")
	}
	restored.Annotations = map[string]string{member.VacantAnnotation: "true"}
	node, err := admit(own, joiner, []corev1.Node{restored})
	if err != nil {
		t.Fatal(err)
	}
	if m, _ := member.FromNode(node.Name, node.Annotations); m.Identity != "1" || node.Labels["rack"] != "b" || node.Spec.PodCIDR != "10.244.1.0/24" {
		t.Errorf("the Node is %+v", node)
	}
	joiner.Identity, joiner.MeshKey = "2", member.Key{2}
	if _, err := admit(own, joiner, []corev1.Node{*node}); err == nil {
		t.Error("a second joiner took the Node from the first")
	}
}
