package controlplane

import (
	"bytes"
	"encoding/json"
	"runtime"
	"testing"
	"weak"

	corev1 "k8s.io/api/core/v1"
	extensionsopenapi "k8s.io/apiextensions-apiserver/pkg/generated/openapi"
	"k8s.io/apiserver/pkg/endpoints/openapi"
	"k8s.io/apiserver/pkg/server"
	"k8s.io/client-go/kubernetes/scheme"
	aggregatoropenapi "k8s.io/kube-aggregator/pkg/generated/openapi"
	"k8s.io/kube-openapi/pkg/builder3"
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

func TestForgottenDefinitionsAreFreedAndMadeAgain(t *testing.T) {
	c := server.DefaultOpenAPIV3Config(kubeopenapi.GetOpenAPIDefinitions, openapi.NewDefinitionNamer(scheme.Scheme))
	pod := corev1.Pod{}.OpenAPIModelName()
	build := func() []byte {
		schemas, err := builder3.BuildOpenAPIDefinitionsForResources(c, pod)
		if err != nil || schemas[pod] == nil {
			t.Fatalf("no schema of a pod is built: %v", err)
		}
		data, err := json.Marshal(schemas)
		if err != nil {
			t.Fatal(err)
		}
		return data
	}
	first := build()
	kept := weak.Make(&c.Definitions[pod].Dependencies[0])
	forgetDefinitions(c)
	if runtime.GC(); kept.Value() != nil {
		t.Error("the config still holds the definitions")
	}
	if !bytes.Equal(build(), first) {
		t.Error("a later build differs")
	}
}
