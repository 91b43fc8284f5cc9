package rekey

import (
	"context"
	"errors"
	"fmt"
	"os"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/retry"

	"kelp/internal/contract/login"
	"kelp/internal/contract/nodefs"
	"kelp/internal/node/component/client"
)

// Revoke ends what would outlast the old keys. Every node must have dropped those.
func Revoke(ctx context.Context) (notes []string, _ error) {
	api, err := client.New(nodefs.Admin)
	if err != nil {
		return nil, err
	}
	if err := pruneAuthorities(ctx, api); err != nil {
		return nil, fmt.Errorf("take the old authorities from aggregated APIs: %w", err)
	}
	// Whoever had the old keys could read these, and make more.
	secrets, ofTokens := api.CoreV1().Secrets(metav1.NamespaceSystem), metav1.ListOptions{FieldSelector: "type=" + string(corev1.SecretTypeBootstrapToken)}
	tokens, err := secrets.List(ctx, ofTokens)
	if err == nil && len(tokens.Items) > 0 {
		notes = append(notes, fmt.Sprintf("the join tokens (%d) are revoked; kelp token create makes a new one", len(tokens.Items)))
		err = secrets.DeleteCollection(ctx, metav1.DeleteOptions{}, ofTokens)
	}
	if err != nil {
		return nil, fmt.Errorf("revoke the join tokens: %w", err)
	}
	if err := endLogins(ctx, api); err != nil {
		return nil, fmt.Errorf("end the logins: %w", err)
	}
	return notes, nil
}

// endLogins is for those that were made under the new authority, while the old keys still
// worked. The others have ended with the old authority.
func endLogins(ctx context.Context, api kubernetes.Interface) error {
	roles, err := api.RbacV1().ClusterRoles().List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	for _, role := range roles.Items {
		if _, isLogin := login.FromRecord(role.Name, role.Annotations); isLogin {
			if err := api.RbacV1().ClusterRoles().Delete(ctx, role.Name, metav1.DeleteOptions{}); err != nil && !apierrors.IsNotFound(err) {
				return err
			}
		}
	}
	return nil
}

// pruneAuthorities is needed since the API server only ever adds to that ConfigMap.
func pruneAuthorities(ctx context.Context, api kubernetes.Interface) error {
	cluster, clusterErr := os.ReadFile(nodefs.CACert)
	frontProxy, frontProxyErr := os.ReadFile(nodefs.FrontProxyCACert)
	if err := errors.Join(clusterErr, frontProxyErr); err != nil {
		return err
	}
	maps := api.CoreV1().ConfigMaps(metav1.NamespaceSystem)
	err := retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		trust, err := maps.Get(ctx, "extension-apiserver-authentication", metav1.GetOptions{})
		if err != nil || trust.Data == nil {
			return err
		}
		trust.Data["client-ca-file"], trust.Data["requestheader-client-ca-file"] = string(cluster), string(frontProxy)
		_, err = maps.Update(ctx, trust, metav1.UpdateOptions{})
		return err
	})
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}
