package admission

import (
	"context"
	"errors"
	"io"
	"slices"

	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/admission"
	genericoptions "k8s.io/apiserver/pkg/server/options"
	"k8s.io/kubernetes/pkg/apis/discovery"
	conversion "k8s.io/kubernetes/pkg/apis/discovery/v1"

	"kelp/internal/node/net/divert"
)

// KeepDiverted adds a plugin that diverts the endpoints which are written to a diverted
// EndpointSlice. The slice's controller would otherwise make them ready again at once.
func KeepDiverted(o *genericoptions.AdmissionOptions) {
	const name = "DivertedEndpoints"
	o.Plugins.Register(name, func(io.Reader) (admission.Interface, error) {
		return diverter{admission.NewHandler(admission.Update)}, nil
	})
	o.RecommendedPluginOrder = append(slices.Clip(o.RecommendedPluginOrder), name)
}

type diverter struct{ *admission.Handler }

// Admit implements admission.MutationInterface.
func (diverter) Admit(_ context.Context, a admission.Attributes, _ admission.ObjectInterfaces) error {
	slice, ok := a.GetObject().(*discovery.EndpointSlice)
	old, hasOld := a.GetOldObject().(*discovery.EndpointSlice)
	options, _ := a.GetOperationOptions().(*metav1.UpdateOptions)
	if !ok || !hasOld || !divert.Is(old) || options != nil && options.FieldManager == divert.Manager {
		return nil
	}
	var before, public discoveryv1.EndpointSlice
	if err := errors.Join(conversion.Convert_discovery_EndpointSlice_To_v1_EndpointSlice(old.DeepCopy(), &before, nil),
		conversion.Convert_discovery_EndpointSlice_To_v1_EndpointSlice(slice, &public, nil)); err != nil {
		return err
	} else if err := divert.Keep(&before, &public); err != nil {
		return err
	}
	return conversion.Convert_v1_EndpointSlice_To_discovery_EndpointSlice(&public, slice, nil)
}
