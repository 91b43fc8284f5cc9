package controlplane

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	rbacv1 "k8s.io/api/rbac/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apiserver/pkg/server"
	"k8s.io/client-go/kubernetes"
	"k8s.io/component-helpers/auth/rbac/reconciliation"
	schedulingdefaults "k8s.io/kubernetes/pkg/apis/scheduling/v1"
	rbacrest "k8s.io/kubernetes/pkg/registry/rbac/rest"
	schedulingrest "k8s.io/kubernetes/pkg/registry/scheduling/rest"
	"k8s.io/kubernetes/plugin/pkg/auth/authorizer/rbac/bootstrappolicy"

	"kelp/internal/contract/plan"
	"kelp/internal/node/controlplane/objects"
)

// A builtInHook stands in for one of the API server's hooks that create built-in
// objects. Upstream's sleep for a second, and then write one object at a time.
// The objects, and the rules for reconciling them, are still upstream's.
type builtInHook struct {
	name, group string
	steps       func(context.Context, kubernetes.Interface) []func() error
}

// displaceHooks turns off upstream's hooks in c. The result adds kelp's to the
// finished server under the same names, so that it is not ready before they end.
func displaceHooks(c *server.Config, n *plan.Node, isNew bool) (add func(*server.GenericAPIServer) error) {
	var hooks []builtInHook
	for _, h := range []builtInHook{
		{rbacrest.PostStartHookName, rbacv1.GroupName, func(ctx context.Context, api kubernetes.Interface) []func() error {
			steps := roleSteps(api, isNew)
			if !isNew {
				return steps
			}
			// The node starts as soon as it has its rights. After a failure, installBuiltIns tries again.
			return slices.Insert(steps, staggered, func() error { _ = objects.InstallRBAC(ctx, n, api); return nil })
		}},
		{schedulingrest.PostStartHookName, schedulingv1.GroupName, prioritySteps},
	} {
		if !c.DisabledPostStartHooks.Has(h.name) && c.MergedResourceConfig.AnyResourceForGroupEnabled(h.group) {
			c.DisabledPostStartHooks.Insert(h.name)
			hooks = append(hooks, h)
		}
	}
	return func(s *server.GenericAPIServer) (err error) {
		for _, h := range hooks {
			c.DisabledPostStartHooks.Delete(h.name) // The server shares this set.
			err = errors.Join(err, s.AddPostStartHook(h.name, h.run))
		}
		return err
	}
}

// A write that comes before admission control is ready looks again only every 100 ms.
// So a hook's first steps start some time apart, and the others once any has succeeded.
const staggered, staggerBy = 8, 12 * time.Millisecond

func (h builtInHook) run(ctx server.PostStartHookContext) error {
	api, err := kubernetes.NewForConfig(ctx.LoopbackClientConfig)
	if err != nil {
		return err
	}
	const atOnce, retryEvery, patience = 2 * staggered, 100 * time.Millisecond, 30 * time.Second
	work, working := errgroup.WithContext(ctx)
	work.SetLimit(atOnce)
	succeeded := make(chan struct{})
	succeed := sync.OnceFunc(func() { close(succeeded) })
	for i, step := range h.steps(ctx, api) {
		var turn <-chan time.Time
		if i < staggered {
			turn = time.After(staggerBy)
		}
		select {
		case <-turn:
		case <-succeeded:
		case <-working.Done():
		}
		work.Go(func() error {
			deadline := time.Now().Add(patience)
			return wait.PollUntilContextCancel(working, retryEvery, true, func(context.Context) (bool, error) {
				err := step()
				if err == nil {
					succeed()
				} else if time.Now().After(deadline) {
					return false, fmt.Errorf("create a built-in object: %w", err)
				}
				return err == nil, nil
			})
		})
	}
	// An error ends the process at once, which a stop must not.
	if err := work.Wait(); ctx.Err() == nil {
		return err
	}
	return nil
}

// roleSteps does not ask a new cluster for each object before it creates it. In any
// other, a needless write would be put to the user's webhooks, which may not answer.
func roleSteps(api kubernetes.Interface, isNew bool) (steps []func() error) {
	rbac, namespaces := api.RbacV1(), api.CoreV1().Namespaces()
	role := func(r reconciliation.RuleOwner, client reconciliation.RuleOwnerModifier) {
		steps = append(steps, func() error {
			if isNew && created(client.Create(r)) {
				return nil
			}
			_, err := (&reconciliation.ReconcileRoleOptions{Role: r, Client: client, Confirm: true}).Run()
			return err
		})
	}
	binding := func(b reconciliation.RoleBinding, client reconciliation.RoleBindingModifier) {
		steps = append(steps, func() error {
			if isNew && created(client.Create(b)) {
				return nil
			}
			_, err := (&reconciliation.ReconcileRoleBindingOptions{RoleBinding: b, Client: client, Confirm: true}).Run()
			return err
		})
	}
	for _, r := range append(bootstrappolicy.ClusterRoles(), bootstrappolicy.ControllerRoles()...) {
		role(reconciliation.ClusterRoleRuleOwner{ClusterRole: &r}, reconciliation.ClusterRoleModifier{Client: rbac.ClusterRoles()})
	}
	for _, b := range append(bootstrappolicy.ClusterRoleBindings(), bootstrappolicy.ControllerRoleBindings()...) {
		binding(reconciliation.ClusterRoleBindingAdapter{ClusterRoleBinding: &b}, reconciliation.ClusterRoleBindingClientAdapter{Client: rbac.ClusterRoleBindings()})
	}
	for _, roles := range bootstrappolicy.NamespaceRoles() {
		for _, r := range roles {
			role(reconciliation.RoleRuleOwner{Role: &r}, reconciliation.RoleModifier{Client: rbac, NamespaceClient: namespaces})
		}
	}
	for _, bindings := range bootstrappolicy.NamespaceRoleBindings() {
		for _, b := range bindings {
			binding(reconciliation.RoleBindingAdapter{RoleBinding: &b}, reconciliation.RoleBindingClientAdapter{Client: rbac, NamespaceClient: namespaces})
		}
	}
	return steps
}

func created[T any](_ T, err error) bool { return err == nil }

func prioritySteps(ctx context.Context, api kubernetes.Interface) (steps []func() error) {
	classes := api.SchedulingV1().PriorityClasses()
	for _, class := range schedulingdefaults.SystemPriorityClasses() {
		steps = append(steps, func() error {
			_, err := classes.Get(ctx, class.Name, metav1.GetOptions{})
			if apierrors.IsNotFound(err) {
				_, err = classes.Create(ctx, class, metav1.CreateOptions{})
			}
			return err
		})
	}
	return steps
}
