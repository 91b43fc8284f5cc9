// Package divert takes a Service's traffic from its own endpoints while a program of kelp
// connect serves it. The Service does not change, so Helm, operators and GitOps tools see
// nothing to correct. Its EndpointSlices say that no endpoint is ready, and each keeps the
// truth in an annotation. If they were emptied instead, their controller would make more.
package divert

import (
	"encoding/json"
	"slices"
	"strings"

	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
)

// Annotation holds the true endpoints of a slice that is diverted.
const Annotation = "kelp/diverted-endpoints"

// Manager is the field manager of the writes that divert a slice and undo that.
const Manager = "kelp-connect"

// Is reports whether a slice is diverted.
func Is(slice metav1.Object) bool {
	_, ok := slice.GetAnnotations()[Annotation]
	return ok
}

// TakesTraffic reports whether a proxy would use any of a slice's endpoints.
func TakesTraffic(slice *discoveryv1.EndpointSlice) bool {
	return slices.ContainsFunc(slice.Endpoints, func(e discoveryv1.Endpoint) bool {
		ready := ptr.Deref(e.Conditions.Ready, true)
		return ready || ptr.Deref(e.Conditions.Serving, ready)
	})
}

// Apply diverts a slice.
func Apply(slice *discoveryv1.EndpointSlice) error {
	data, err := json.Marshal(slice.Endpoints)
	if err != nil {
		return err
	}
	metav1.SetMetaDataAnnotation(&slice.ObjectMeta, Annotation, string(data))
	for i := range slice.Endpoints {
		slice.Endpoints[i].Conditions.Ready, slice.Endpoints[i].Conditions.Serving = new(false), new(false)
	}
	return nil
}

// Keep diverts what somebody else writes over the diverted slice old.
func Keep(old, slice *discoveryv1.EndpointSlice) error {
	// A controller writes what it knows. Anybody else hands back the conditions that they have read.
	if !strings.HasSuffix(slice.Labels[discoveryv1.LabelManagedBy], "controller.k8s.io") {
		truth := old.DeepCopy()
		Undo(truth)
		for i, e := range slice.Endpoints {
			same := slices.IndexFunc(old.Endpoints, func(o discoveryv1.Endpoint) bool { return equality.Semantic.DeepEqual(o, e) })
			if same >= 0 && same < len(truth.Endpoints) {
				slice.Endpoints[i].Conditions = truth.Endpoints[same].Conditions
			}
		}
	} else if equality.Semantic.DeepEqual(slice.Endpoints, old.Endpoints) && Is(slice) {
		return nil
	}
	return Apply(slice)
}

// Undo is the reverse of Apply. If the annotation is damaged, the slice's controller mends the endpoints.
func Undo(slice *discoveryv1.EndpointSlice) {
	var endpoints []discoveryv1.Endpoint
	if json.Unmarshal([]byte(slice.Annotations[Annotation]), &endpoints) == nil {
		slice.Endpoints = endpoints
	}
	delete(slice.Annotations, Annotation)
}
