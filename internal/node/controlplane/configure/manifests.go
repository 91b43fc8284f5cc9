package configure

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/discovery/cached/memory"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/restmapper"
	"sigs.k8s.io/yaml"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/setup"
	"kelp/internal/node/component/client"
)

// patience is how long an object waits for what earlier ones bring, such as a webhook's pod.
const patience = 2 * time.Minute

type object struct {
	*unstructured.Unstructured
	place string
}

func (o object) fault(err error) error {
	return fmt.Errorf("%s: %s %s: %w", o.place, o.GetKind(), o.GetName(), err)
}

// rank puts first what other objects need.
func (o object) rank() int {
	return -slices.Index([]string{"ServiceAccount", "RuntimeClass", "PriorityClass", "CustomResourceDefinition", "Namespace"}, o.GetKind())
}

func decode(documents []setup.Object) (objects []object, _ error) {
	for _, doc := range documents {
		data, err := doc.Text, error(nil)
		if !json.Valid(data) {
			data, err = yaml.YAMLToJSONStrict(data)
		}
		whole := new(unstructured.Unstructured)
		if err == nil {
			err = whole.UnmarshalJSON(data)
		}
		if err == nil && whole.IsList() {
			err = whole.EachListItem(func(item runtime.Object) error {
				objects = append(objects, object{item.(*unstructured.Unstructured), doc.Place})
				return nil
			})
		} else {
			objects = append(objects, object{whole, doc.Place})
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", doc.Place, err)
		}
	}
	slices.SortStableFunc(objects, func(a, b object) int { return cmp.Compare(a.rank(), b.rank()) })
	return objects, nil
}

type applier struct {
	api     dynamic.Interface
	mapper  *restmapper.DeferredDiscoveryRESTMapper
	objects []object
}

// applyManifests applies all objects, or none. A dry run finds most faults. It cannot judge an
// object that needs another, so a later fault takes back what has been applied.
func applyManifests(ctx context.Context, documents []setup.Object) error {
	objects, err := decode(documents)
	if err != nil || len(objects) == 0 {
		return err
	}
	config, err := client.Config(nodefs.Admin)
	if err != nil {
		return err
	}
	config.WarningHandler = rest.NoWarnings{}
	a := applier{
		api: dynamic.NewForConfigOrDie(config), objects: objects,
		mapper: restmapper.NewDeferredDiscoveryRESTMapper(memory.NewMemCacheClient(discovery.NewDiscoveryClientForConfigOrDie(config))),
	}
	for _, o := range objects {
		if err := a.apply(ctx, o, metav1.DryRunAll); err != nil && !a.mayPass(o, err) && !apierrors.IsForbidden(err) {
			return o.fault(err)
		}
	}
	var undos []func() error
	for _, o := range objects {
		undo, err := a.applyPatiently(ctx, o)
		if err == nil {
			undos = append(undos, undo)
			continue
		}
		err = o.fault(err)
		for i, undo := range slices.Backward(undos) {
			if stuck := undo(); stuck != nil && !apierrors.IsNotFound(stuck) {
				err = errors.Join(err, objects[i].fault(fmt.Errorf("it could not be taken back: %w", stuck)))
			}
		}
		return err
	}
	return nil
}

func (a applier) resource(o object) (dynamic.ResourceInterface, error) {
	kind := o.GroupVersionKind()
	mapping, err := a.mapper.RESTMapping(kind.GroupKind(), kind.Version)
	if err != nil {
		return nil, err
	} else if mapping.Scope.Name() != meta.RESTScopeNameNamespace {
		return a.api.Resource(mapping.Resource), nil
	}
	return a.api.Resource(mapping.Resource).Namespace(cmp.Or(o.GetNamespace(), metav1.NamespaceDefault)), nil
}

func (a applier) apply(ctx context.Context, o object, dryRun ...string) error {
	resource, err := a.resource(o)
	if err != nil {
		return err
	}
	data, err := o.MarshalJSON()
	if err == nil {
		_, err = resource.Patch(ctx, o.GetName(), types.ApplyPatchType, data, metav1.PatchOptions{
			FieldManager: manager, Force: new(true), FieldValidation: metav1.FieldValidationStrict, DryRun: dryRun,
		})
	}
	return err
}

// mayPass reports whether a failure may end once the other objects are there and have started.
func (a applier) mayPass(o object, err error) bool {
	has := func(kind string, match func(object) bool) bool {
		return slices.ContainsFunc(a.objects, func(other object) bool { return other.GetKind() == kind && match(other) })
	}
	defined := has("CustomResourceDefinition", func(definition object) bool {
		group, _, _ := unstructured.NestedString(definition.Object, "spec", "group")
		kind, _, _ := unstructured.NestedString(definition.Object, "spec", "names", "kind")
		return o.GroupVersionKind().GroupKind() == schema.GroupKind{Group: group, Kind: kind}
	})
	newNamespace := has("Namespace", func(namespace object) bool { return namespace.GetName() == o.GetNamespace() })
	switch {
	case meta.IsNoMatchError(err):
		return defined
	case apierrors.IsNotFound(err):
		return defined || newNamespace
	case apierrors.IsForbidden(err):
		// A new namespace soon gets the account that a pod needs, and one that was taken back soon goes.
		return newNamespace && (apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause) || o.GetKind() == "Pod" && strings.Contains(err.Error(), `serviceaccount "default" not found`))
	}
	return apierrors.IsInternalError(err) && strings.Contains(err.Error(), "failed calling webhook")
}

// applyPatiently returns a function that puts back what was there.
func (a applier) applyPatiently(ctx context.Context, o object) (undo func() error, err error) {
	for deadline := time.Now().Add(patience); ; time.Sleep(200 * time.Millisecond) {
		if undo, err = a.prepareUndo(ctx, o); err == nil {
			err = a.apply(ctx, o)
		}
		if err == nil || !a.mayPass(o, err) && !errors.Is(err, errEnding) || time.Now().After(deadline) {
			return undo, err
		}
		a.mapper.Reset()
	}
}

var errEnding = errors.New("it is still being deleted")

func (a applier) prepareUndo(ctx context.Context, o object) (undo func() error, _ error) {
	resource, err := a.resource(o)
	if err != nil {
		return nil, err
	}
	old, err := resource.Get(ctx, o.GetName(), metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return func() error {
			return resource.Delete(ctx, o.GetName(), metav1.DeleteOptions{PropagationPolicy: new(metav1.DeletePropagationBackground)})
		}, nil
	} else if err != nil {
		return nil, err
	} else if old.GetDeletionTimestamp() != nil {
		return nil, errEnding
	}
	return func() error {
		now, err := resource.Get(ctx, o.GetName(), metav1.GetOptions{})
		if err == nil {
			old.SetResourceVersion(now.GetResourceVersion())
			_, err = resource.Update(ctx, old, metav1.UpdateOptions{FieldManager: manager})
		}
		return err
	}, nil
}
