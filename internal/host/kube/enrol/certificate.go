package enrol

import (
	"context"
	"crypto/x509/pkix"
	"fmt"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/client-go/kubernetes"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/certificate/csr"
	"k8s.io/client-go/util/keyutil"

	"kelp/internal/contract/nodefs"
)

// approvalTime is how long a cluster that approves nodes by itself may take.
const approvalTime = 5 * time.Second

func userName(node string) string { return nodefs.KubeletUser + node }

// requestCertificate returns a kubelet's certificate and key. It makes the
// kubelet's own calls, whose wrapper there would hide the request's name.
func requestCertificate(ctx context.Context, api kubernetes.Interface, node string, note func(string)) ([]byte, error) {
	keyPEM, err := keyutil.MakeEllipticPrivateKeyPEM()
	if err != nil {
		return nil, err
	}
	key, err := keyutil.ParsePrivateKeyPEM(keyPEM)
	if err != nil {
		return nil, err
	}
	request, err := certutil.MakeCSR(key, &pkix.Name{CommonName: userName(node), Organization: []string{user.NodesGroup}}, nil, nil)
	if err != nil {
		return nil, err
	}
	usages := []certificatesv1.KeyUsage{certificatesv1.UsageDigitalSignature, certificatesv1.UsageClientAuth}
	name, uid, err := csr.RequestCertificateWithContext(ctx, api, request, "", certificatesv1.KubeAPIServerClientKubeletSignerName, nil, usages, key)
	if err != nil {
		return nil, err
	}
	noted := make(chan struct{})
	slow := time.AfterFunc(approvalTime, func() {
		defer close(noted)
		note("the cluster has not issued the node's certificate yet; its administrator can run: kubectl certificate approve " + name)
	})
	cert, err := csr.WaitForCertificate(ctx, api, name, uid)
	if !slow.Stop() {
		<-noted
	}
	if err != nil {
		return nil, fmt.Errorf("the request %s for the node's certificate: %w", name, err)
	}
	// The kubelet's store takes the first block for the key.
	return append(keyPEM, cert...), nil
}
