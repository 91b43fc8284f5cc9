package addon

import (
	"context"
	"fmt"
	"reflect"

	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	rbacapply "k8s.io/client-go/applyconfigurations/rbac/v1"
	"k8s.io/client-go/kubernetes"

	"kelp/internal/layout"
)

const nodeRole = "kelp:node"

// nodeRules are the rights of kelp's controllers in the node process.
func nodeRules() []*rbacapply.PolicyRuleApplyConfiguration {
	read := []string{"get", "list", "watch"}
	rule := func(group string, verbs []string, resources ...string) *rbacapply.PolicyRuleApplyConfiguration {
		return rbacapply.PolicyRule().WithAPIGroups(group).WithVerbs(verbs...).WithResources(resources...)
	}
	return []*rbacapply.PolicyRuleApplyConfiguration{
		rule("", read, "namespaces", "nodes", "pods", "services", "persistentvolumeclaims", "persistentvolumes"),
		rule("discovery.k8s.io", read, "endpointslices"),
		rule("networking.k8s.io", read, "networkpolicies"),
		rule("storage.k8s.io", read, "storageclasses"),
		rule("", []string{"create", "delete"}, "persistentvolumes"),
		rule("", []string{"patch", "update"}, "services/status"),
		rule("", []string{"create", "patch", "update"}, "events"),
		rule("events.k8s.io", []string{"create", "patch", "update"}, "events"),
		// To tell when a pod can be created.
		rule("", []string{"get"}, "serviceaccounts").WithResourceNames("default"),
		rule("", []string{"get"}, "configmaps").WithResourceNames("kube-root-ca.crt"),
	}
}

// installRBAC writes only when a newer kelp needs other rights.
func installRBAC(ctx context.Context, api kubernetes.Interface) error {
	role := rbacapply.ClusterRole(nodeRole).WithRules(nodeRules()...)
	if !roleIsCurrent(ctx, api, role) {
		if _, err := api.RbacV1().ClusterRoles().Apply(ctx, role, ApplyOptions); err != nil {
			return fmt.Errorf("apply the role %s: %w", nodeRole, err)
		}
	}
	return ensure(ctx, api.RbacV1().ClusterRoleBindings(), &rbacv1.ClusterRoleBinding{
		ObjectMeta: metav1.ObjectMeta{Name: nodeRole},
		RoleRef:    rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: "ClusterRole", Name: nodeRole},
		Subjects:   []rbacv1.Subject{{APIGroup: rbacv1.GroupName, Kind: rbacv1.GroupKind, Name: layout.NodeAddonsGroup}},
	})
}

func roleIsCurrent(ctx context.Context, api kubernetes.Interface, want *rbacapply.ClusterRoleApplyConfiguration) bool {
	stored, err := api.RbacV1().ClusterRoles().Get(ctx, nodeRole, metav1.GetOptions{})
	if err != nil {
		return false
	}
	have, err := rbacapply.ExtractClusterRole(stored, ApplyOptions.FieldManager)
	return err == nil && reflect.DeepEqual(have.Rules, want.Rules)
}

// metricsReader lets whoever may view a namespace run kubectl top there.
func metricsReader() *rbacv1.ClusterRole {
	return &rbacv1.ClusterRole{
		ObjectMeta: metav1.ObjectMeta{Name: "kelp:metrics-reader", Labels: map[string]string{"rbac.authorization.k8s.io/aggregate-to-view": "true"}},
		Rules:      []rbacv1.PolicyRule{{APIGroups: []string{"metrics.k8s.io"}, Resources: []string{"nodes", "pods"}, Verbs: []string{"get", "list", "watch"}}},
	}
}
