package enrol

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/version"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	certutil "k8s.io/client-go/util/cert"

	"kelp/internal/contract/config"
	"kelp/internal/contract/mixed"
	"kelp/internal/contract/mixed/mixedapi"
)

func wantError(t *testing.T, what string, err error, want string) {
	t.Helper()
	if (want == "") != (err == nil) || err != nil && !strings.Contains(err.Error(), want) {
		t.Errorf("%s: got %v, want %q", what, err, want)
	}
}

func someAuthority(t *testing.T) []byte {
	t.Helper()
	ca, _, err := certutil.GenerateSelfSignedCertKey("other", nil, nil)
	if err != nil {
		t.Fatal(err)
	}
	return ca
}

func TestKubeconfig(t *testing.T) {
	ca, dir := someAuthority(t), t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "ca.crt"), ca, 0o600); err != nil {
		t.Fatal(err)
	}
	inline := "certificate-authority-data: " + base64.StdEncoding.EncodeToString(ca)
	clean := `apiVersion: v1
kind: Config
clusters:
- name: c
  cluster:
    server: https://192.0.2.1:6443
    ` + inline + `
users:
- name: u
  user:
    token: abcdef.0123456789abcdef
contexts:
- {name: x, context: {cluster: c, user: u}}
current-context: x
`
	edit := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(clean) }
	const token = "token: abcdef.0123456789abcdef"
	for name, test := range map[string]struct{ text, refusal string }{
		"clean":              {text: clean},
		"CRLF":               {text: edit("\n", "\r\n")},
		"BOM":                {text: "\ufeff" + clean},
		"comments":           {text: "# for ann\n\n---\n" + edit("users:", "\n# who\nusers: # one")},
		"no kind":            {text: edit("apiVersion: v1\nkind: Config\n", "")},
		"no current context": {text: edit("current-context: x\n", "")},
		"relative authority": {text: edit(inline, "certificate-authority: ca.crt")},
		"an unused plugin":   {text: edit("users:\n", "users:\n- {name: other, user: {exec: {command: login}}}\n")},

		"empty":             {"", "no contexts"},
		"a token":           {"abcdef.0123456789abcdef\n", "not a kubeconfig"},
		"deep":              {strings.Repeat("[", 20_000), "not a kubeconfig"},
		"exec":              {edit(token, "exec: {command: login}"), "runs no program"},
		"provider":          {edit(token, "auth-provider: {name: oidc}"), "runs no program"},
		"no credentials":    {edit(token, "{}"), "neither a token"},
		"unknown context":   {edit("current-context: x", "current-context: z"), `must be one of ["x"]`},
		"unknown user":      {edit("user: u", "user: v"), `the user "v"`},
		"unknown cluster":   {edit("cluster: c,", "cluster: d,"), `the cluster "d"`},
		"insecure":          {edit(inline, "insecure-skip-tls-verify: true"), "needs certificate-authority"},
		"proxy":             {edit(inline, inline+"\n    proxy-url: http://192.0.2.2"), "proxy-url"},
		"plain HTTP":        {edit("https:", "http:"), "is not a URL"},
		"missing authority": {edit(inline, "certificate-authority: gone.crt"), "gone.crt"},
		"cut authority":     {edit(inline, inline[:len("certificate-authority-data: ")+400]), "certificate authority"},
	} {
		c, err := readKubeconfig([]byte(test.text), filepath.Join(dir, "bootstrap"))
		wantError(t, name, err, test.refusal)
		if err == nil && (c.Host != "https://192.0.2.1:6443" || "token: "+c.BearerToken != token || !bytes.Equal(c.CAData, ca)) {
			t.Errorf("%s: read %v", name, c)
		}
	}
}

func TestEachFailureHasItsMessage(t *testing.T) {
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.Header.Get("Authorization") {
		case "Bearer old":
			_ = json.NewEncoder(w).Encode(version.Info{GitVersion: "v1.34.3"})
		case "Bearer page":
			_, _ = fmt.Fprint(w, "<html>")
		default:
			w.WriteHeader(http.StatusUnauthorized)
		}
	}))
	ca := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
	try := func(token string, ca []byte, want string) {
		t.Helper()
		api := kubernetes.NewForConfigOrDie(&rest.Config{Host: server.URL, BearerToken: token, TLSClientConfig: rest.TLSClientConfig{CAData: ca}})
		wantError(t, token, explain(mixedapi.CheckVersion(t.Context(), api), "F", server.URL), want)
	}
	try("old", ca, "runs Kubernetes v1.34")
	try("page", ca, "no Kubernetes API server")
	try("expired", ca, "does not accept the credentials in F")
	try("other authority", someAuthority(t), "does not fit the authority")
	server.Close()
	try("gone", ca, "cannot reach the API server that F names")
}

func TestSettle(t *testing.T) {
	prefix := netip.MustParsePrefix
	usual := mixed.Cluster{Pods: prefix("10.8.0.0/16"), Services: prefix("10.9.0.0/20"), DNS: []string{"10.9.0.10"}, Domain: "cluster.local", VNI: 7, VXLANPort: 8472}
	const backend = "flannel.alpha.coreos.com/backend-type"
	for name, test := range map[string]struct {
		change        func(*findings, *config.Config, *mixed.Cluster)
		refusal, note string
	}{
		"Flannel's settings": {change: func(f *findings, _ *config.Config, want *mixed.Cluster) {
			f.flannel.Backend.Port, f.flannel.Backend.MTU, want.VXLANPort, want.MTU = 4789, 1400, 4789, 1400
		}},
		"kubeadm's settings": {note: "UDP port 8472", change: func(f *findings, _ *config.Config, want *mixed.Cluster) {
			f.flannel.Network, f.kubeadm.Networking.PodSubnet = "", "10.8.0.0/16"
			f.kubelet.ClusterDNS, f.kubelet.ClusterDomain = []string{"10.9.0.3"}, "corp.test"
			want.DNS, want.Domain = f.kubelet.ClusterDNS, "corp.test"
		}},
		"the user's range wins": {change: func(_ *findings, c *config.Config, want *mixed.Cluster) {
			c.Network.PodCIDR, want.Pods = prefix("10.8.0.0/17"), prefix("10.8.0.0/17")
		}},
		"a wrong range":  {refusal: "does not hold 10.8.1.0/24", change: func(_ *findings, c *config.Config, _ *mixed.Cluster) { c.Network.PodCIDR = prefix("10.7.0.0/16") }},
		"no range":       {refusal: "network.podCIDR", change: func(f *findings, _ *config.Config, _ *mixed.Cluster) { f.flannel.Network = "" }},
		"no DNS":         {refusal: "kubelet.config.clusterDNS", change: func(f *findings, _ *config.Config, _ *mixed.Cluster) { f.dnsService = "" }},
		"direct routing": {refusal: "DirectRouting", change: func(f *findings, _ *config.Config, _ *mixed.Cluster) { f.flannel.Backend.DirectRouting = true }},
		"dual stack":     {refusal: "IPv4 alone", change: func(f *findings, _ *config.Config, _ *mixed.Cluster) { f.services = append(f.services, "fd00::/112") }},
		"host-gw":        {refusal: `backend "host-gw"`, change: func(f *findings, _ *config.Config, _ *mixed.Cluster) { f.nodes[0].Annotations[backend] = "host-gw" }},
		"no Flannel":     {refusal: "lacks the annotation", change: func(f *findings, _ *config.Config, _ *mixed.Cluster) { f.nodes[0].Annotations = nil }},
	} {
		f := &findings{services: []string{"10.9.0.0/20"}, dnsService: "10.9.0.10", flannel: flannelConfig{Network: "10.8.0.0/16"}, nodes: []corev1.Node{{
			Spec: corev1.NodeSpec{PodCIDRs: []string{"10.8.1.0/24"}},
			ObjectMeta: metav1.ObjectMeta{Name: "a", Annotations: map[string]string{
				backend: "vxlan", "flannel.alpha.coreos.com/kube-subnet-manager": "true", "flannel.alpha.coreos.com/public-ip": "192.0.2.1",
				"flannel.alpha.coreos.com/backend-data": `{"VNI":7,"VtepMAC":"02:00:00:00:00:01"}`,
			}},
		}}}
		var cfg config.Config
		var got mixed.Cluster
		want, noted := usual, ""
		test.change(f, &cfg, &want)
		err := f.settle(&got, cfg, func(text string) { noted = text })
		wantError(t, name, err, test.refusal)
		if err == nil && (!reflect.DeepEqual(got, want) || (noted == "") != (test.note == "") || !strings.Contains(noted, test.note)) {
			t.Errorf("%s: got %+v and the note %q\nwant %+v and %q", name, got, noted, want, test.note)
		}
	}
}
