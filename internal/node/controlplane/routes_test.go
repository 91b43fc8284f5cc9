package controlplane

import (
	"net/http"
	"net/http/httptest"
	"reflect"
	"testing"

	"github.com/emicklei/go-restful/v3"
	"k8s.io/apiserver/pkg/server"
	"k8s.io/client-go/kubernetes/scheme"
)

func TestTheAPIServerRoutesWithoutExpressions(t *testing.T) {
	handler := server.NewAPIServerHandler("test", scheme.Codecs, func(h http.Handler) http.Handler { return h }, nil)
	api := new(restful.WebService).Path("/api/v1").Produces(restful.MIME_JSON)
	for _, path := range []string{"/pods/{name}", "/pods/{name}/proxy/{path:*}"} {
		api.Route(api.GET(path).To(func(r *restful.Request, w *restful.Response) {
			w.AddHeader("Matched", r.PathParameter("name")+r.PathParameter("path"))
		}))
	}
	handler.GoRestfulContainer.Add(api)

	dropRouteExpressions(handler.GoRestfulContainer)
	for _, route := range api.Routes() {
		if field := reflect.ValueOf(route).FieldByName("pathExpr"); !field.IsValid() || !field.IsNil() {
			t.Errorf("%s keeps its expression; re-examine routes.go", route.Path)
		}
	}
	for _, c := range []struct {
		method, path string
		status       int
		matched      string
	}{
		{http.MethodGet, "/pods/a", http.StatusOK, "a"},
		{http.MethodGet, "/pods/a/proxy/b/c", http.StatusOK, "ab/c"},
		{http.MethodGet, "/nodes", http.StatusNotFound, ""},
		{http.MethodPut, "/pods/a", http.StatusMethodNotAllowed, ""},
		{http.MethodOptions, "/pods/a", http.StatusMethodNotAllowed, ""},
	} {
		w := httptest.NewRecorder()
		handler.ServeHTTP(w, httptest.NewRequest(c.method, "/api/v1"+c.path, nil))
		if w.Code != c.status || w.Header().Get("Matched") != c.matched {
			t.Errorf("%s %s: got %d and %q", c.method, c.path, w.Code, w.Header().Get("Matched"))
		}
	}
}
