package podusers

import (
	"context"
	"strings"
	"testing"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kelp/internal/node/runtime/idledger"
)

func TestEachRefusalOfAUserNamespaceNamesItsCause(t *testing.T) {
	type lines = []*cri.IDMapping
	good := &cri.IDMapping{HostId: 1000, Length: 100000}
	m := &Manager{ledger: idledger.Ledger(t.TempDir())}
	for _, c := range []struct {
		userns *cri.UserNamespace
		want   string
	}{
		{nil, ""},
		{&cri.UserNamespace{Mode: cri.NamespaceMode_NODE}, ""},
		{&cri.UserNamespace{Gids: lines{good}}, "0 UID mappings"},
		{&cri.UserNamespace{Uids: lines{good}, Gids: lines{good, good}}, "2 GID mappings"},
		{&cri.UserNamespace{Uids: lines{{ContainerId: 1, HostId: 1000, Length: 100000}}, Gids: lines{good}}, "does not map UID 0"},
		{&cri.UserNamespace{Uids: lines{good}, Gids: lines{{HostId: 1000}}}, "does not map GID 0"},
		{&cri.UserNamespace{Uids: lines{good}, Gids: lines{good}}, "only to the kubelet's pods"},
	} {
		request := &cri.RunPodSandboxRequest{Config: &cri.PodSandboxConfig{
			Metadata: &cri.PodSandboxMetadata{Uid: t.Name()},
			Linux: &cri.LinuxPodSandboxConfig{SecurityContext: &cri.LinuxSandboxSecurityContext{
				NamespaceOptions: &cri.NamespaceOption{UsernsOptions: c.userns},
			}},
		}}
		passed := false
		_, err := m.Intercept(t.Context(), request, nil, func(context.Context, any) (any, error) { passed = true; return nil, nil })
		if passed != (c.want == "") || (err == nil) != passed || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%v: passed on: %v; got %v, want %q", c.userns, passed, err, c.want)
		}
	}
}
