// Package client connects the node's components to the API server, each under
// its own identity, and has their ways to wait for it and to follow its objects.
package client

import (
	"fmt"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"kelp/internal/layout"
)

// WriteKubeconfigs writes layout.Kubeconfig for each identity. They name the
// certificate's file, which client-go reads again when it is renewed.
func WriteKubeconfigs(ids ...layout.Identity) error {
	for _, id := range ids {
		if err := clientcmd.WriteToFile(kubeconfig(id), layout.Kubeconfig(id)); err != nil {
			return err
		}
	}
	return nil
}

func kubeconfig(id layout.Identity) clientcmdapi.Config {
	const name = "kelp"
	return clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{name: {Server: fmt.Sprintf("https://127.0.0.1:%d", layout.APIPort), CertificateAuthority: layout.CACert}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{name: {ClientCertificate: id.File(), ClientKey: id.File()}},
		Contexts:       map[string]*clientcmdapi.Context{name: {Cluster: name, AuthInfo: name}},
		CurrentContext: name,
	}
}

// New returns a client that acts as id.
func New(id layout.Identity) (*kubernetes.Clientset, error) { return connect(kubeconfig(id), id) }

func connect(file clientcmdapi.Config, id layout.Identity) (*kubernetes.Clientset, error) {
	config, err := clientcmd.NewDefaultClientConfig(file, nil).ClientConfig()
	if err != nil {
		return nil, err
	}
	config.ContentType = runtime.ContentTypeProtobuf
	config.QPS, config.Burst = 200, 400
	config.UserAgent = "kelp-" + string(id)
	return kubernetes.NewForConfig(config)
}
