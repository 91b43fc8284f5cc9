package controlplane

import (
	"maps"
	"slices"
	"testing"

	"k8s.io/kubernetes/plugin/pkg/auth/authorizer/rbac/bootstrappolicy"
)

// Upstream's hook also carries roles over from Kubernetes 1.8 and 1.13, which no
// kelp cluster has run. A later migration would have to be added to roleSteps.
func TestUpstreamHasNoNewRoleMigration(t *testing.T) {
	got := slices.Concat(slices.Sorted(maps.Keys(bootstrappolicy.ClusterRolesToAggregate())), slices.Sorted(maps.Keys(bootstrappolicy.ClusterRoleBindingsToSplit())))
	if want := []string{"admin", "edit", "view", "system:discovery"}; !slices.Equal(got, want) {
		t.Errorf("upstream migrates %v; only %v are known to be too old to matter", got, want)
	}
}
