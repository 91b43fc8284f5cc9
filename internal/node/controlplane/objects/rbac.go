package objects

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"

	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	rbacapply "k8s.io/client-go/applyconfigurations/rbac/v1"
	"k8s.io/client-go/kubernetes"

	"kelp/internal/contract/member"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
)

const nodeRole, workerRole, dnsRole = "kelp:node", "kelp:worker", "kelp:custom-dns"

// nodeRules are the rights of kelp's controllers in every node process.
// Admission holds a worker to its own volumes. A further right needs a role of its own,
// because a control-plane node of an earlier release puts back its rules once a minute.
func nodeRules() []*rbacapply.PolicyRuleApplyConfiguration {
	read := []string{"get", "list", "watch"}
	return []*rbacapply.PolicyRuleApplyConfiguration{
		rule("", read, "namespaces", "nodes", "pods", "services", "persistentvolumeclaims", "persistentvolumes"),
		rule("discovery.k8s.io", read, "endpointslices"),
		rule("networking.k8s.io", read, "networkpolicies"),
		rule("storage.k8s.io", read, "storageclasses"),
		rule("", []string{"create", "delete"}, "persistentvolumes"),
		rule("", []string{"create", "patch", "update"}, "events"),
		rule("events.k8s.io", []string{"create", "patch", "update"}, "events"),
		// To tell when a pod can be created.
		rule("", []string{"get"}, "serviceaccounts").WithResourceNames("default"),
		rule("", []string{"get"}, "configmaps").WithResourceNames("kube-root-ca.crt"),
	}
}

func rule(group string, verbs []string, resources ...string) *rbacapply.PolicyRuleApplyConfiguration {
	return rbacapply.PolicyRule().WithAPIGroups(group).WithVerbs(verbs...).WithResources(resources...)
}

// InstallRBAC is the part of Install that gives the nodes their rights.
func InstallRBAC(ctx context.Context, n *plan.Node, api kubernetes.Interface) error {
	customDNS := rule("", []string{"get", "list", "watch"}, "configmaps").WithResourceNames(nodefs.CustomDNS)
	err := errors.Join(
		installRole(ctx, api, nodeRole, nodeRules(), nodefs.NodeAddonsGroup),
		installRole(ctx, api, dnsRole, []*rbacapply.PolicyRuleApplyConfiguration{customDNS}, nodefs.NodeAddonsGroup, nodefs.WorkerAddonsGroup),
	)
	if err != nil || n.Member == nil {
		return err
	}
	return errors.Join(
		installRole(ctx, api, workerRole, nodeRules(), nodefs.WorkerAddonsGroup),
		bind(ctx, api, "kelp:joiners", "system:node-bootstrapper", member.WorkerTokens, member.ControlPlaneTokens),
	)
}

// installRole writes only when a rule is missing. Another release's nodes may need those that are left over.
func installRole(ctx context.Context, api kubernetes.Interface, name string, rules []*rbacapply.PolicyRuleApplyConfiguration, groups ...string) error {
	role := rbacapply.ClusterRole(name).WithRules(rules...)
	if !roleIsCurrent(ctx, api, role) {
		if _, err := api.RbacV1().ClusterRoles().Apply(ctx, role, ApplyOptions); err != nil {
			return fmt.Errorf("apply the role %s: %w", name, err)
		}
	}
	return bind(ctx, api, name, name, groups...)
}

func bind(ctx context.Context, api kubernetes.Interface, name, role string, groups ...string) error {
	binding := &rbacv1.ClusterRoleBinding{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		RoleRef:    rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: "ClusterRole", Name: role},
	}
	for _, group := range groups {
		binding.Subjects = append(binding.Subjects, rbacv1.Subject{APIGroup: rbacv1.GroupName, Kind: rbacv1.GroupKind, Name: group})
	}
	return ensure(ctx, api.RbacV1().ClusterRoleBindings(), binding)
}

// roleIsCurrent does without ExtractClusterRole, which parses the schema of every API type and keeps it in memory.
func roleIsCurrent(ctx context.Context, api kubernetes.Interface, want *rbacapply.ClusterRoleApplyConfiguration) bool {
	stored, err := api.RbacV1().ClusterRoles().Get(ctx, *want.Name, metav1.GetOptions{})
	if err != nil {
		return false
	}
	for _, wanted := range want.Rules {
		if !slices.ContainsFunc(stored.Rules, func(have rbacv1.PolicyRule) bool { return reflect.DeepEqual(have, rbacv1.PolicyRule(wanted)) }) {
			return false
		}
	}
	return true
}

// metricsReader lets whoever may view a namespace run kubectl top there.
func metricsReader() *rbacv1.ClusterRole {
	return &rbacv1.ClusterRole{
		ObjectMeta: metav1.ObjectMeta{Name: "kelp:metrics-reader", Labels: map[string]string{"rbac.authorization.k8s.io/aggregate-to-view": "true"}},
		Rules:      []rbacv1.PolicyRule{{APIGroups: []string{"metrics.k8s.io"}, Resources: []string{"nodes", "pods"}, Verbs: []string{"get", "list", "watch"}}},
	}
}
