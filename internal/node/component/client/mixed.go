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

	"kelp/internal/contract/mixed"
	"kelp/internal/contract/nodefs"
	"kelp/internal/sys/atomicfile"
)

// Mixed writes the kubeconfigs of the kubelet and kube-proxy for a cluster
// that is not kelp's, and returns a client. All three use the certificate that
// the kubelet keeps, and renews, in certDir.
func Mixed(c mixed.Cluster, certDir string) (*kubernetes.Clientset, error) {
	if err := errors.Join(os.MkdirAll(certDir, 0o700), os.MkdirAll(nodefs.PKI, 0o700)); err != nil {
		return nil, err
	}
	credential, err := kubeletCredential(certDir)
	if err != nil {
		return nil, err
	}
	config := kubeconfig(nodefs.Kubelet)
	cluster, user := config.Clusters[config.CurrentContext], config.AuthInfos[config.CurrentContext]
	cluster.Server, cluster.TLSServerName = c.Server, c.ServerName
	user.ClientCertificate, user.ClientKey = credential, credential
	err = errors.Join(
		atomicfile.Write(nodefs.CACert, c.CA, 0o600),
		clientcmd.WriteToFile(config, nodefs.Kubeconfig(nodefs.Kubelet)),
		clientcmd.WriteToFile(config, nodefs.Kubeconfig(nodefs.KubeProxy)),
	)
	if err != nil {
		return nil, err
	}
	return connect(config, nodefs.NodeAddons)
}

// kubeletCredential returns the path of the kubelet's current certificate. If
// the node has just enrolled, that is the new one.
func kubeletCredential(certDir string) (string, error) {
	store, err := certificate.NewFileStore("kubelet-client", certDir, certDir, "", "")
	if err != nil {
		return "", err
	}
	enrolled, err := os.ReadFile(mixed.CredentialFile)
	if err == nil {
		if _, err = store.Update(enrolled, enrolled); err == nil {
			err = os.Remove(mixed.CredentialFile)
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
