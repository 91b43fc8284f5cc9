package controlplane

import (
	"encoding/json"
	"net/http"
	"sync"

	"github.com/emicklei/go-restful/v3"
	extensionsopenapi "k8s.io/apiextensions-apiserver/pkg/generated/openapi"
	"k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/server/mux"
	"k8s.io/apiserver/pkg/server/routes"
	"k8s.io/apiserver/pkg/util/openapi"
	aggregatoropenapi "k8s.io/kube-aggregator/pkg/generated/openapi"
	"k8s.io/kube-openapi/pkg/common"
	"k8s.io/kube-openapi/pkg/handler3"
	"k8s.io/kubernetes/cmd/kube-apiserver/app"
)

// serveOpenAPIOnDemand has upstream build each of the built-in APIs' OpenAPI
// documents when it is first asked for. By itself it builds them all before it
// serves, and keeps them. The server must have SkipOpenAPIInstallation, and all
// its APIs.
func serveOpenAPIOnDemand(s *server.GenericAPIServer, c *server.Config) error {
	const v3 = "/openapi/v3"
	paths, apis := s.Handler.NonGoRestfulMux, s.Handler.GoRestfulContainer
	v2Config, v3Config := *c.OpenAPIConfig, *c.OpenAPIV3Config
	// A build writes to its definitions, so each must make its own.
	forgetDefinitions(&v3Config)

	paths.Handle("/openapi/v2", onDemand(func(m *mux.PathRecorderMux) {
		routes.OpenAPI{Config: new(v2Config)}.InstallV2(apis, m)
	}))
	index := handler3.OpenAPIV3Discovery{Paths: map[string]handler3.OpenAPIV3DiscoveryGroupVersion{}}
	for _, api := range apis.RegisteredWebServices() {
		// With no hash in the address, a client checks its copy by the ETag.
		path := v3 + api.RootPath()
		index.Paths[api.RootPath()[1:]] = handler3.OpenAPIV3DiscoveryGroupVersion{ServerRelativeURL: path}
		paths.UnlistedHandle(path, onDemand(func(m *mux.PathRecorderMux) {
			routes.OpenAPI{V3Config: new(v3Config)}.InstallV3(restful.NewContainer().Add(api), m)
		}))
	}
	data, err := json.Marshal(index)
	if err != nil {
		return err
	}
	paths.HandleFunc(v3, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_, _ = w.Write(data)
	})
	return nil
}

// narrowOpenAPI gives the two servers beside the built-in APIs only their own
// definitions. Each would otherwise build, and keep, those of every API.
func narrowOpenAPI(c *app.Config) {
	for config, own := range map[*server.Config]common.GetOpenAPIDefinitions{
		&c.ApiExtensions.GenericConfig.Config: extensionsopenapi.GetOpenAPIDefinitions,
		&c.Aggregator.GenericConfig.Config:    aggregatoropenapi.GetOpenAPIDefinitions,
	} {
		config.OpenAPIConfig = new(*config.OpenAPIConfig) // The servers share the original.
		config.OpenAPIConfig.GetDefinitions = openapi.GetOpenAPIDefinitionsWithoutDisabledFeatures(own)
	}
}

// forgetDefinitions lets go of the definitions of every type, which upstream keeps after
// it has installed the APIs. A later build makes its own.
func forgetDefinitions(c *common.OpenAPIV3Config) {
	// The first build leaves this function in the config, and it holds that build's definitions.
	c.Definitions, c.GetOperationIDAndTagsFromRoute = nil, nil
}

// onDemand serves what install adds to a mux, calling it at the first request.
func onDemand(install func(*mux.PathRecorderMux)) http.Handler {
	installed := sync.OnceValue(func() http.Handler {
		m := mux.NewPathRecorderMux("openapi")
		install(m)
		return m
	})
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { installed().ServeHTTP(w, r) })
}
