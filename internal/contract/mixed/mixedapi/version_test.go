package mixedapi

import (
	"fmt"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/version"
)

func TestSkew(t *testing.T) {
	for _, test := range []struct {
		server  version.Info
		refusal string
	}{
		{version.Info{GitVersion: "v1.37.0"}, ""},
		{version.Info{GitVersion: "v1.38.2+k3s1"}, ""},
		{version.Info{GitVersion: "v1.40.9-eks-1234"}, ""},
		{version.Info{GitVersion: "v1.36.9"}, "runs Kubernetes v1.36.9, and this kelp has v1.37"},
		{version.Info{GitVersion: "v1.37.0", EmulationMajor: "1", EmulationMinor: "36"}, "version mismatch"},
		{version.Info{GitVersion: "v1.41.0"}, "use a kelp with v1.38 to v1.41"},
		{version.Info{}, "none of Kubernetes 1"},
	} {
		if err := checkSkew(test.server, "v1.37"); (err == nil) != (test.refusal == "") || !strings.Contains(fmt.Sprint(err), test.refusal) {
			t.Errorf("%s: got %v, want %q", test.server.GitVersion, err, test.refusal)
		}
	}
}
