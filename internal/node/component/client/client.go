// Package client connects the node's components to the API server, each under its
// own identity. It also has helpers to wait for the API and to watch objects.
package client

import (
	"fmt"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"kelp/internal/contract/nodefs"
)

// WriteKubeconfigs writes nodefs.Kubeconfig for each identity. They name the
// certificate's file, which client-go reads again when it is renewed.
func WriteKubeconfigs(ids ...nodefs.Identity) error {
	for _, id := range ids {
		if err := clientcmd.WriteToFile(kubeconfig(id), nodefs.Kubeconfig(id)); err != nil {
			return err
		}
	}
	return nil
}

func kubeconfig(id nodefs.Identity) clientcmdapi.Config {
	const name = "kelp"
	return clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{name: {Server: fmt.Sprintf("https://127.0.0.1:%d", nodefs.APIPort), CertificateAuthority: nodefs.CACert}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{name: {ClientCertificate: id.File(), ClientKey: id.File()}},
		Contexts:       map[string]*clientcmdapi.Context{name: {Cluster: name, AuthInfo: name}},
		CurrentContext: name,
	}
}

// New returns a client that acts as id.
func New(id nodefs.Identity) (*kubernetes.Clientset, error) { return connect(kubeconfig(id), id) }

// Config is for other kinds of client that act as id.
func Config(id nodefs.Identity) (*rest.Config, error) { return restConfig(kubeconfig(id), id) }

func restConfig(file clientcmdapi.Config, id nodefs.Identity) (*rest.Config, error) {
	config, err := clientcmd.NewDefaultClientConfig(file, nil).ClientConfig()
	if err != nil {
		return nil, err
	}
	config.QPS, config.Burst = 200, 400
	config.UserAgent = "kelp-" + string(id)
	return config, nil
}

func connect(file clientcmdapi.Config, id nodefs.Identity) (*kubernetes.Clientset, error) {
	config, err := restConfig(file, id)
	if err != nil {
		return nil, err
	}
	config.ContentType = runtime.ContentTypeProtobuf
	return kubernetes.NewForConfig(config)
}
