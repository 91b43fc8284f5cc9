package client

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/cache"

	"kelp/internal/contract/member"
)

// OnControlPlanes returns a handler of Nodes that calls changed whenever the set of
// control-plane nodes may have changed.
func OnControlPlanes(changed func(any)) cache.ResourceEventHandler {
	return cache.ResourceEventHandlerFuncs{AddFunc: changed, DeleteFunc: changed, UpdateFunc: func(before, after any) {
		// A node that joins a restored cluster gets a Node that was there already.
		if before.(*corev1.Node).Annotations[member.ControlPlaneAnnotation] != after.(*corev1.Node).Annotations[member.ControlPlaneAnnotation] {
			changed(after)
		}
	}}
}
