package controlplane

import (
	"reflect"

	"github.com/emicklei/go-restful/v3"
)

// dropRouteExpressions frees the regular expression that go-restful compiles for each of
// the API's thousand routes. Only a router that Kubernetes does not use reads them. The
// server must not serve yet.
func dropRouteExpressions(apis *restful.Container) {
	for _, api := range apis.RegisteredWebServices() {
		routes := api.Routes()
		for i := range routes {
			if field := reflect.ValueOf(&routes[i]).Elem().FieldByName("pathExpr"); field.IsValid() {
				reflect.NewAt(field.Type(), field.Addr().UnsafePointer()).Elem().SetZero()
			}
		}
	}
}
