package mixedapi

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/version"
	"k8s.io/client-go/kubernetes"
	baseversion "k8s.io/component-base/version"

	"kelp/internal/contract/member"
)

// CheckVersion fails unless Kubernetes supports this kubelet with that server.
func CheckVersion(ctx context.Context, api kubernetes.Interface) error {
	ctx, cancel := context.WithTimeout(ctx, 20*time.Second)
	defer cancel()
	data, err := api.Discovery().RESTClient().Get().AbsPath("/version").DoRaw(ctx)
	if err != nil {
		return err
	}
	var server version.Info
	if err := json.Unmarshal(data, &server); err != nil {
		return fmt.Errorf("the server is no Kubernetes API server: its /version is %.80q", data)
	}
	return checkSkew(server, "v"+baseversion.DefaultKubeBinaryVersion)
}

func checkSkew(server version.Info, own string) error {
	if server.EmulationMinor != "" {
		return member.CheckSkew("v"+server.EmulationMajor+"."+server.EmulationMinor, own, false)
	}
	return member.CheckSkew(server.GitVersion, own, false)
}
