package client

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/certificate"

	"kelp/internal/atomicfile"
	"kelp/internal/foreign"
	"kelp/internal/layout"
)

// Foreign writes the kubeconfigs of the kubelet and kube-proxy for a cluster
// that is not kelp's, and returns a client. All three use the certificate that
// the kubelet keeps, and renews, in certDir.
func Foreign(c foreign.Cluster, certDir string) (*kubernetes.Clientset, error) {
	if err := errors.Join(os.MkdirAll(certDir, 0o700), os.MkdirAll(layout.PKI, 0o700)); err != nil {
		return nil, err
	}
	credential, err := kubeletCredential(certDir)
	if err != nil {
		return nil, err
	}
	config := kubeconfig(layout.Kubelet)
	cluster, user := config.Clusters[config.CurrentContext], config.AuthInfos[config.CurrentContext]
	cluster.Server, cluster.TLSServerName = c.Server, c.ServerName
	user.ClientCertificate, user.ClientKey = credential, credential
	err = errors.Join(
		atomicfile.Write(layout.CACert, c.CA, 0o600),
		clientcmd.WriteToFile(config, layout.Kubeconfig(layout.Kubelet)),
		clientcmd.WriteToFile(config, layout.Kubeconfig(layout.KubeProxy)),
	)
	if err != nil {
		return nil, err
	}
	return connect(config, layout.NodeAddons)
}

// kubeletCredential returns the path of the kubelet's current certificate. If
// the node has just enrolled, that is the new one.
func kubeletCredential(certDir string) (string, error) {
	store, err := certificate.NewFileStore("kubelet-client", certDir, certDir, "", "")
	if err != nil {
		return "", err
	}
	enrolled, err := os.ReadFile(foreign.CredentialFile)
	if err == nil {
		if _, err = store.Update(enrolled, enrolled); err == nil {
			err = os.Remove(foreign.CredentialFile)
		}
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", fmt.Errorf("store the node's certificate: %w", err)
	}
	const remedy = "run kelp join --bootstrap-kubeconfig again, which keeps the node's data"
	current, err := store.Current()
	if err != nil {
		return "", fmt.Errorf("the node has no certificate (%w); %s", err, remedy)
	}
	if end := current.Leaf.NotAfter; time.Now().After(end) {
		return "", fmt.Errorf("the node's certificate expired at %s; %s", end.Format(time.RFC3339), remedy)
	}
	return store.CurrentPath(), nil
}
