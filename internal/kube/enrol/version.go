package enrol

import (
	"context"
	"encoding/json"
	"fmt"

	utilversion "k8s.io/apimachinery/pkg/util/version"
	"k8s.io/apimachinery/pkg/version"
	"k8s.io/client-go/kubernetes"
	baseversion "k8s.io/component-base/version"
)

// maxSkew is how many minor versions a kubelet and kube-proxy may be behind the
// API server. They may not be ahead of it.
const maxSkew = 3

// CheckVersion fails unless Kubernetes supports this kubelet with that server.
func CheckVersion(ctx context.Context, api kubernetes.Interface) error {
	ctx, cancel := context.WithTimeout(ctx, answerTime)
	defer cancel()
	data, err := api.Discovery().RESTClient().Get().AbsPath("/version").DoRaw(ctx)
	if err != nil {
		return err
	}
	var server version.Info
	if err := json.Unmarshal(data, &server); err != nil {
		return fmt.Errorf("the server is no Kubernetes API server: its /version is %.80q", data)
	}
	return checkSkew(server, utilversion.MustParse(baseversion.DefaultKubeBinaryVersion))
}

func checkSkew(info version.Info, own *utilversion.Version) error {
	text := info.GitVersion
	if info.EmulationMinor != "" {
		text = info.EmulationMajor + "." + info.EmulationMinor
	}
	server, err := utilversion.ParseMajorMinor(text)
	if err != nil {
		return fmt.Errorf("read the API server's version: %w", err)
	}
	const versions = "the cluster runs Kubernetes %s and this kelp's kubelet is %s, "
	switch {
	case server.LessThan(own):
		return fmt.Errorf(versions+"and a kubelet may not be newer than its API server; upgrade the cluster", server, own)
	case server.GreaterThan(own.AddMinor(maxSkew)):
		return fmt.Errorf(versions+"and a kubelet may be at most %d minor versions older than its API server; upgrade kelp", server, own, maxSkew)
	}
	return nil
}
