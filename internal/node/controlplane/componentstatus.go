package controlplane

import (
	"errors"
	"strings"

	"github.com/emicklei/go-restful/v3"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/managedfields"
	"k8s.io/apiserver/pkg/endpoints"
	"k8s.io/apiserver/pkg/registry/rest"
	"k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/kubernetes/pkg/api/legacyscheme"
	"k8s.io/kubernetes/pkg/probe"
	"k8s.io/kubernetes/pkg/registry/core/componentstatus"
)

// serveComponentStatuses answers kubectl get componentstatuses from within the
// process. Upstream asks the scheduler and the controller manager on ports that
// need no login, which kelp does not open.
func serveComponentStatuses(s *server.GenericAPIServer, c controllers, etcd storagebackend.Config) error {
	const resource = "componentstatuses"
	components := map[string]componentstatus.Server{
		"scheduler": c.scheduler, "controller-manager": c.manager, "etcd-0": &componentstatus.EtcdServer{Config: etcd},
	}
	scheme, own := legacyscheme.Scheme, restful.NewContainer()
	own.Router(restful.CurlyRouter{})
	api := endpoints.APIGroupVersion{
		Storage: map[string]rest.Storage{resource: componentstatus.NewStorage(func() map[string]componentstatus.Server { return components })},
		Root:    server.DefaultLegacyAPIPrefix, GroupVersion: corev1.SchemeGroupVersion,
		Serializer: legacyscheme.Codecs, ParameterCodec: legacyscheme.ParameterCodec,
		Typer: scheme, Creater: scheme, Convertor: scheme, ConvertabilityChecker: scheme, Defaulter: scheme,
		UnsafeConvertor: runtime.UnsafeObjectConvertor(scheme), Namer: meta.NewAccessor(),
		TypeConverter: managedfields.NewDeducedTypeConverter(), EquivalentResourceRegistry: runtime.NewEquivalentResourceRegistry(),
	}
	if _, _, err := api.InstallREST(own); err != nil {
		return err
	}
	// A request gets here only once it is authorized, and has matched upstream's route.
	s.Handler.GoRestfulContainer.Filter(func(r *restful.Request, w *restful.Response, next *restful.FilterChain) {
		if strings.HasPrefix(r.Request.URL.Path, "/api/v1/"+resource) {
			own.Dispatch(w.ResponseWriter, r.Request)
		} else {
			next.ProcessFilter(r, w)
		}
	})
	return nil
}

// DoServerCheck makes caches a componentstatus.Server.
func (c *caches) DoServerCheck() (probe.Result, string, error) {
	switch err := c.check(); {
	case err == nil:
		return probe.Success, "ok", nil
	case !c.started() && c.elected:
		return probe.Success, "standing by", nil
	case errors.Is(err, errFilling):
		return probe.Success, "starting", nil
	default:
		return probe.Failure, err.Error(), nil
	}
}
