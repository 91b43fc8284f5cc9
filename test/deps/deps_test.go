// Package deps checks that the programs which start often stay light: linking
// Kubernetes costs each start a fifth of a second and many megabytes.
package deps

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

func TestProgramsStayLight(t *testing.T) {
	heavy := []string{"k8s.io/kubernetes/", "k8s.io/apiserver/", "k8s.io/client-go/", "go.etcd.io/etcd/", "github.com/coredns/", "kelp/test/"}
	for program, banned := range map[string][]string{
		"kelp":      append([]string{"k8s.io/", "github.com/containerd/"}, heavy...),
		"kelp-init": heavy,
		// There is one for each pod, and these packages take memory as they start.
		"kelp-shim":   append([]string{"google.golang.org/", "github.com/containerd/ttrpc"}, heavy...),
		"kelp-gvisor": heavy,
		"kelp-cni":    heavy,
		"kelp-nft":    heavy,
	} {
		t.Run(program, func(t *testing.T) {
			var stderr strings.Builder
			list := exec.Command("go", "list", "-deps", "kelp/cmd/"+program)
			list.Stderr = &stderr
			out, err := list.Output()
			if err != nil {
				t.Fatalf("%v\n%s", err, &stderr)
			}
			for pkg := range strings.FieldsSeq(string(out)) {
				if slices.ContainsFunc(banned, func(prefix string) bool { return strings.HasPrefix(pkg, prefix) }) {
					t.Errorf("links %s", pkg)
				}
			}
		})
	}
}
