package enrol

import (
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	certutil "k8s.io/client-go/util/cert"
)

// readKubeconfig reads a file as kubectl would, and refuses what the node could
// not use, or what would run a program.
func readKubeconfig(data []byte, path string) (*rest.Config, error) {
	file, err := clientcmd.Load(data)
	if err != nil {
		return nil, fmt.Errorf("it is not a kubeconfig: %w", err)
	}
	contexts := slices.Sorted(maps.Keys(file.Contexts))
	if file.CurrentContext == "" && len(contexts) == 1 {
		file.CurrentContext = contexts[0]
	}
	current := file.Contexts[file.CurrentContext]
	if len(contexts) == 0 {
		return nil, errors.New("it has no contexts; a bootstrap kubeconfig has one, with a cluster and a user")
	} else if current == nil {
		return nil, fmt.Errorf("current-context is %q, and must be one of %q", file.CurrentContext, contexts)
	}
	cluster, user := file.Clusters[current.Cluster], file.AuthInfos[current.AuthInfo]
	switch {
	case cluster == nil:
		return nil, fmt.Errorf("its context names the cluster %q, which it does not have", current.Cluster)
	case user == nil:
		return nil, fmt.Errorf("its context names the user %q, which it does not have", current.AuthInfo)
	case user.Exec != nil || user.AuthProvider != nil:
		return nil, fmt.Errorf("the user %q has exec or auth-provider, and kelp runs no program that a kubeconfig names; give a token or a client certificate", current.AuthInfo)
	case user.Token == "" && user.TokenFile == "" && user.ClientCertificate == "" && len(user.ClientCertificateData) == 0:
		return nil, fmt.Errorf("the user %q has neither a token nor a client certificate", current.AuthInfo)
	case cluster.InsecureSkipTLSVerify || cluster.CertificateAuthority == "" && len(cluster.CertificateAuthorityData) == 0:
		return nil, errors.New("the cluster needs certificate-authority-data or certificate-authority, and no insecure-skip-tls-verify: the kubelet knows the API server by that authority")
	case cluster.ProxyURL != "":
		return nil, errors.New("the cluster has a proxy-url, and a node must reach the API server and the other nodes directly")
	}
	if server, err := url.Parse(cluster.Server); err != nil || server.Scheme != "https" || server.Hostname() == "" {
		return nil, fmt.Errorf("the server %q is not a URL such as https://192.0.2.1:6443", cluster.Server)
	}

	cluster.LocationOfOrigin, user.LocationOfOrigin = path, path
	if err := clientcmd.ResolveLocalPaths(file); err != nil {
		return nil, err
	}
	c, err := clientcmd.NewNonInteractiveClientConfig(*file, file.CurrentContext, &clientcmd.ConfigOverrides{}, nil).ClientConfig()
	if err != nil {
		return nil, err
	}
	if err := rest.LoadTLSFiles(c); err != nil {
		return nil, err
	}
	if _, err := certutil.ParseCertsPEM(c.CAData); err != nil {
		return nil, fmt.Errorf("the cluster's certificate authority: %w", err)
	}
	// The node will have none of the user's environment, so a proxy there must not hide a fault.
	c.Proxy = func(*http.Request) (*url.URL, error) { return nil, nil }
	return c, nil
}
