// Package mixedapi reads the API of a cluster that kelp did not create: its
// version, the node's permissions and Flannel's peers. The host uses it to enrol a
// node, and the node uses it as it runs.
package mixedapi

import (
	"context"
	"fmt"
	"strings"

	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"kelp/internal/contract/nodefs"
)

// A kubelet may read its own Node and pods, and Services. The node's network
// needs these too, named as kubectl does.
var (
	networkResources = []string{"nodes", "endpointslices.discovery.k8s.io", "servicecidrs.networking.k8s.io"}
	policyResources  = []string{"pods", "namespaces", "networkpolicies.networking.k8s.io"}
)

// CheckNetworkRights fails unless the node can find the other nodes and the
// Services' endpoints.
func CheckNetworkRights(ctx context.Context, api kubernetes.Interface, node string) error {
	denied, err := unwatchable(ctx, api, networkResources)
	if err != nil || denied == "" {
		return err
	}
	return fmt.Errorf("the node may not watch %s, so its pods would reach neither other nodes nor Services; have the cluster's administrator run:\n"+
		"  kubectl create clusterrolebinding kelp-%s --clusterrole system:node-proxier --user %s", denied, node, nodefs.KubeletUser+node)
}

// PolicyCaveat says why the node cannot enforce NetworkPolicy, or returns "".
func PolicyCaveat(ctx context.Context, api kubernetes.Interface) (string, error) {
	denied, err := unwatchable(ctx, api, policyResources)
	if err != nil || denied == "" {
		return "", err
	}
	return fmt.Sprintf("it could not watch %s, so it does not enforce NetworkPolicy (docs/mixed.md has the role to grant)", denied), nil
}

// unwatchable lists the resources that api may not list and watch in all namespaces.
func unwatchable(ctx context.Context, api kubernetes.Interface, resources []string) (string, error) {
	var denied []string
	for _, name := range resources {
		resource, group, _ := strings.Cut(name, ".")
		for _, verb := range []string{"list", "watch"} {
			review, err := api.AuthorizationV1().SelfSubjectAccessReviews().Create(ctx, &authorizationv1.SelfSubjectAccessReview{
				Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: &authorizationv1.ResourceAttributes{Verb: verb, Group: group, Resource: resource}},
			}, metav1.CreateOptions{})
			if err != nil {
				return "", fmt.Errorf("ask for the node's rights: %w", err)
			}
			if !review.Status.Allowed {
				denied = append(denied, resource)
				break
			}
		}
	}
	return strings.Join(denied, ", "), nil
}
