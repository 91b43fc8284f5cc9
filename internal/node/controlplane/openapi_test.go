package controlplane

import (
	"bytes"
	"encoding/json"
	"testing"

	extensionsopenapi "k8s.io/apiextensions-apiserver/pkg/generated/openapi"
	aggregatoropenapi "k8s.io/kube-aggregator/pkg/generated/openapi"
	"k8s.io/kube-openapi/pkg/common"
	"k8s.io/kube-openapi/pkg/validation/spec"
	kubeopenapi "k8s.io/kubernetes/pkg/generated/openapi"
)

// The aggregator merges the servers' documents, and would rename a definition on
// which two of them differ.
func TestNarrowDefinitionsAreThoseOfKubernetes(t *testing.T) {
	ref := func(name string) spec.Ref { return spec.MustCreateRef("#/definitions/" + name) }
	all := kubeopenapi.GetOpenAPIDefinitions(ref)
	text := func(d common.OpenAPIDefinition) []byte {
		data, err := json.Marshal(d.Schema)
		if err != nil {
			t.Fatal(err)
		}
		return data
	}
	for _, own := range []common.GetOpenAPIDefinitions{extensionsopenapi.GetOpenAPIDefinitions, aggregatoropenapi.GetOpenAPIDefinitions} {
		shared := 0
		for name, definition := range own(ref) {
			if wide, ok := all[name]; ok {
				if shared++; !bytes.Equal(text(definition), text(wide)) {
					t.Errorf("%s differs", name)
				}
			}
		}
		if shared == 0 {
			t.Error("no definition has a name that Kubernetes knows")
		}
	}
}
