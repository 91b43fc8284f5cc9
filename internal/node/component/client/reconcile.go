package client

import (
	"context"

	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
)

// Reconcile runs an informer until ctx ends, and calls act for one object at a
// time: when it appears, when it changes, and at each resync, which is the
// retry. what names the action in the log. act must not change its object.
func Reconcile[T klog.KMetadata](ctx context.Context, informer cache.SharedInformer, what string, act func(T) error) error {
	handle := func(obj any) {
		if object, ok := obj.(T); ok {
			if err := act(object); err != nil {
				klog.ErrorS(err, "Cannot "+what+"; will retry", "object", klog.KObj(object))
			}
		}
	}
	if _, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: handle, UpdateFunc: func(_, obj any) { handle(obj) }}); err != nil {
		return err
	}
	informer.RunWithContext(ctx)
	return nil
}
