package metrics

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/endpoints/handlers/negotiation"
	"k8s.io/apiserver/pkg/endpoints/handlers/responsewriters"
	"k8s.io/apiserver/pkg/server"
	"k8s.io/metrics/pkg/apis/metrics/v1beta1"
)

// Announce adds the API to the plain list of groups at /apis, which clients
// without aggregated discovery read. The aggregator, whose config this is, lists
// only groups that have an APIService.
func Announce(aggregator *server.Config) {
	chain := aggregator.BuildHandlerChainFunc
	aggregator.BuildHandlerChainFunc = func(next http.Handler, c *server.Config) http.Handler {
		return chain(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if list, ok := plainGroups(next, r); ok {
				responsewriters.WriteObjectNegotiated(c.Serializer, negotiation.DefaultEndpointRestrictions, schema.GroupVersion{}, w, r, http.StatusOK, withGroup(list), false)
			} else {
				next.ServeHTTP(w, r)
			}
		}), c)
	}
}

// plainGroups returns upstream's answer if r asks for the plain list.
func plainGroups(upstream http.Handler, r *http.Request) (list *metav1.APIGroupList, ok bool) {
	if r.Method != http.MethodGet || strings.TrimSuffix(r.URL.Path, "/") != "/apis" || strings.Contains(r.Header.Get("Accept"), "apidiscovery.k8s.io") {
		return nil, false
	}
	asJSON, answer := r.Clone(r.Context()), httptest.NewRecorder()
	asJSON.Header = http.Header{"Accept": {"application/json"}}
	upstream.ServeHTTP(answer, asJSON)
	ok = answer.Code == http.StatusOK && json.Unmarshal(answer.Body.Bytes(), &list) == nil
	return list, ok
}

func withGroup(list *metav1.APIGroupList) *metav1.APIGroupList {
	own := v1beta1.SchemeGroupVersion
	if !slices.ContainsFunc(list.Groups, func(g metav1.APIGroup) bool { return g.Name == own.Group }) {
		version := metav1.GroupVersionForDiscovery{GroupVersion: own.String(), Version: own.Version}
		list.Groups = append(list.Groups, metav1.APIGroup{Name: own.Group, Versions: []metav1.GroupVersionForDiscovery{version}, PreferredVersion: version})
	}
	return list
}
