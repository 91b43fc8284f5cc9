package controlplane

import (
	"github.com/emicklei/go-restful/v3"

	"kelp/internal/sys/private"
)

// dropRouteExpressions frees the regular expression that go-restful compiles for each of
// the API's thousand routes. Only a router that Kubernetes does not use reads them. The
// server must not serve yet.
func dropRouteExpressions(apis *restful.Container) {
	for _, api := range apis.RegisteredWebServices() {
		routes := api.Routes()
		for i := range routes {
			private.Value(&routes[i], "pathExpr").SetZero()
		}
	}
}
