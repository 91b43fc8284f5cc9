//go:build e2e

package chaos

import (
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"os"
	"path/filepath"
	"testing"
	"time"
)

func TestExpiredCertificates(t *testing.T) {
	u := newUser(t, "dave")
	u.create("")
	u.run("kelp kubectl create secret generic door --from-literal word=sesame")
	// After one year the certificates have expired, and after ten their authorities.
	for _, years := range []int{2, 11} {
		u.run("kelp down")
		u.age(years)
		u.run(upCommand)
		u.connect()
		pod := idlePod("after-years")
		u.createPod(pod)
		await(t, "a pod to run", func() error { return u.runs(pod.Name) })
		// These go through the kubelet's certificates, and the encryption key.
		if got := u.run("kelp kubectl exec after-years -- echo alive; kelp kubectl get secret door -o jsonpath={.data.word} | base64 -d"); got != "alive\nsesame" {
			t.Fatalf("after %d years: %q", years, got)
		}
		u.run("kelp kubectl delete pod after-years")
	}
}

// age moves the dates of all the cluster's certificates back, the kubeconfigs' too.
func (u *user) age(years int) {
	u.t.Helper()
	dir := u.Path(dataDir + "/lib/kelp/pki")
	var issuers []tls.Certificate
	authorities, _ := filepath.Glob(dir + "/*.crt")
	for _, file := range authorities {
		pair, err := tls.LoadX509KeyPair(file, file[:len(file)-len("crt")]+"key")
		check(u.t, err)
		issuers = append(issuers, pair)
	}
	leaves, _ := filepath.Glob(dir + "/*.pem")
	aged := 0
	for _, file := range append(authorities, leaves...) {
		text, err := os.ReadFile(file)
		check(u.t, err)
		block, key := pem.Decode(text)
		cert, err := x509.ParseCertificate(block.Bytes)
		check(u.t, err)
		cert.NotBefore, cert.NotAfter = cert.NotBefore.AddDate(-years, 0, 0), cert.NotAfter.AddDate(-years, 0, 0)
		for _, issuer := range issuers {
			if cert.CheckSignatureFrom(issuer.Leaf) == nil {
				block.Bytes, err = x509.CreateCertificate(rand.Reader, cert, issuer.Leaf, cert.PublicKey, issuer.PrivateKey)
				check(u.t, err)
				check(u.t, os.WriteFile(file, append(pem.EncodeToMemory(block), key...), 0))
				if cert.NotAfter.Before(time.Now()) {
					aged++
				}
			}
		}
	}
	if aged == 0 || aged < len(leaves) {
		u.t.Fatalf("only %d of %d certificates have expired", aged, len(leaves))
	}
	u.run(`cert=$(sed /END/q "$1/admin.pem" | base64 -w0)
		sed -i -E "s|(client-certificate-data: ).*|\1$cert|; s|(certificate-authority-data: ).*|\1$(base64 -w0 "$1/ca.crt")|" \
			.kube/config "$KELP_HOME/clusters/kelp/kubeconfig"`, dir)
}
