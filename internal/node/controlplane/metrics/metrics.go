// Package metrics serves metrics.k8s.io, which kubectl top and the
// HorizontalPodAutoscaler read, from inside the API server.
//
// It has no pod and no port, so it cannot be the unavailable API that breaks
// discovery and the deletion of namespaces. Nor has it an APIService: the name
// is free for a metrics-server of the user's, which then gets every request.
// Kubelets are read only when someone asks.
package metrics

import (
	"errors"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apiserver/pkg/registry/rest"
	"k8s.io/apiserver/pkg/server"
	"k8s.io/client-go/informers"
	api "k8s.io/metrics/pkg/apis/metrics"
	"k8s.io/metrics/pkg/apis/metrics/v1beta1"
)

// Install adds the API to a server that has not yet started. The informers are
// the server's own, which hold every pod and node already.
func Install(s *server.GenericAPIServer, factory informers.SharedInformerFactory) error {
	fetch, err := fetchThrough(s.LoopbackClientConfig)
	if err != nil {
		return err
	}
	source := &source{
		nodes:    factory.Core().V1().Nodes().Lister(),
		pods:     factory.Core().V1().Pods().Lister(),
		kubelets: newKubelets(fetch),
	}

	// Only the version that metrics-server has, so that it replaces all of this.
	scheme := runtime.NewScheme()
	if err := errors.Join(api.AddToScheme(scheme), v1beta1.AddToScheme(scheme), scheme.SetVersionPriority(v1beta1.SchemeGroupVersion)); err != nil {
		return err
	}
	metav1.AddToGroupVersion(scheme, schema.GroupVersion{Version: "v1"})
	group := server.NewDefaultAPIGroupInfo(api.GroupName, scheme, metav1.ParameterCodec, serializer.NewCodecFactory(scheme))
	group.VersionedResourcesStorageMap[v1beta1.SchemeGroupVersion.Version] = map[string]rest.Storage{
		"nodes": nodeStorage{source: source},
		"pods":  podStorage{source: source},
	}
	return s.InstallAPIGroup(&group)
}
