package membership

import (
	"encoding/json"
	"net/netip"
	"strings"
	"testing"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"kelp/internal/contract/member"
	"kelp/internal/contract/pki"
)

func TestWhichJoinersAreApproved(t *testing.T) {
	joiner := func(change func(*member.Member)) member.Member {
		m := newMember("new", 4, netip.AddrPort{})
		change(&m)
		return m
	}
	plain := joiner(func(*member.Member) {})
	for _, c := range []struct {
		name   string
		joiner member.Member
		token  string
		// nodes counts the Nodes afterwards; there were two.
		nodes  int
		denial string
	}{
		{"a worker", plain, "usable", 3, ""},
		{"a member that asks again", worker, "usable", 2, ""},
		{"with a token that has expired", plain, "passed", 2, "has expired, or was revoked"},
		{"with a token that was revoked", plain, "absent", 2, "has expired, or was revoked"},
		{"a control-plane node with a worker's token", joiner(func(m *member.Member) { m.API = somewhere }), "usable", 2, "the token is for workers"},
		{"a member's name", joiner(func(m *member.Member) { m.Name = worker.Name }), "usable", 2, "it has a node called worker"},
		{"the name of a Node that is no member", joiner(func(m *member.Member) { m.Name = "made-up" }), "usable", 2, "it has a node called made-up"},
		{"this node's name, before it has a Node", joiner(func(m *member.Member) { m.Name = first.Name }), "usable", 2, "that of the node kelp"},
		{"this node's key", joiner(func(m *member.Member) { m.MeshKey = first.MeshKey }), "usable", 2, "that of the node kelp"},
		{"a member's key", joiner(func(m *member.Member) { m.MeshKey = worker.MeshKey }), "usable", 2, "that of the node worker"},
		{"a name with a dot", joiner(func(m *member.Member) { m.Name = "kubernetes.default" }), "usable", 2, "its name is none"},
		{"no mesh key", joiner(func(m *member.Member) { m.MeshKey = member.Key{} }), "usable", 2, "cannot read the node's application"},
		{"no endpoint", joiner(func(m *member.Member) { m.Endpoint = netip.AddrPort{} }), "usable", 2, "cannot read the node's application"},
		{"an endpoint on loopback", joiner(func(m *member.Member) { m.Endpoint = netip.MustParseAddrPort("127.0.0.1:1") }), "usable", 2, "could not reach it on loopback"},
	} {
		t.Run(c.name, func(t *testing.T) {
			token := func(id string, life time.Duration) *corev1.Secret {
				return &corev1.Secret{
					ObjectMeta: metav1.ObjectMeta{Namespace: metav1.NamespaceSystem, Name: "bootstrap-token-" + id},
					Data:       map[string][]byte{"expiration": []byte(time.Now().Add(life).Format(time.RFC3339))},
				}
			}
			request, err := pki.KubeletRequest(c.joiner.Name, pki.MemberKey(c.joiner.MeshKey))
			check(t, err)
			application, err := json.Marshal(member.Application{MeshKey: c.joiner.MeshKey, Endpoint: c.joiner.Endpoint, API: c.joiner.API})
			check(t, err)
			r := &certificatesv1.CertificateSigningRequest{
				ObjectMeta: metav1.ObjectMeta{Name: "request", Annotations: map[string]string{member.ApplicationAnnotation: string(application)}},
				Spec:       certificatesv1.CertificateSigningRequestSpec{Request: request, Username: "system:bootstrap:" + c.token, Groups: []string{member.WorkerTokens}},
			}
			api := fake.NewSimpleClientset(r.DeepCopy(), token("usable", time.Hour), token("passed", -time.Second),
				nodeOf(worker), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "made-up"}})
			check(t, answer(t.Context(), firstPlan(), api, r))

			r, err = api.CertificatesV1().CertificateSigningRequests().Get(t.Context(), r.Name, metav1.GetOptions{})
			check(t, err)
			if verdicts := r.Status.Conditions; len(verdicts) != 1 ||
				(verdicts[0].Type == certificatesv1.CertificateApproved) != (c.denial == "") || !strings.Contains(verdicts[0].Message, c.denial) {
				t.Errorf("got %+v, want the denial %q", verdicts, c.denial)
			}
			if nodes, err := api.CoreV1().Nodes().List(t.Context(), metav1.ListOptions{}); err != nil || len(nodes.Items) != c.nodes {
				t.Errorf("there are %d Nodes, want %d; %v", len(nodes.Items), c.nodes, err)
			}
		})
	}
}
