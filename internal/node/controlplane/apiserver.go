package controlplane

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"strconv"
	"strings"

	"k8s.io/apiserver/pkg/server"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	logsapi "k8s.io/component-base/logs/api/v1"
	"k8s.io/kubernetes/cmd/kube-apiserver/app"
	"k8s.io/kubernetes/cmd/kube-apiserver/app/options"

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/config"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/pki"
	"kelp/internal/contract/plan"
	"kelp/internal/node/component"
	"kelp/internal/node/controlplane/admission"
	"kelp/internal/node/controlplane/etcd"
	"kelp/internal/node/controlplane/logins"
	"kelp/internal/node/controlplane/membership"
	"kelp/internal/node/controlplane/metrics"
	"kelp/internal/sys/linger"
)

func apiServerFlags(n *plan.Node, keys keyFiles) config.Flags {
	flags := config.Flags{
		"etcd-servers":             etcd.Endpoint(),
		"advertise-address":        n.IP().String(),
		"secure-port":              strconv.Itoa(nodefs.APIPort),
		"service-cluster-ip-range": joinRanges(n, func(f addrs.Family) netip.Prefix { return f.Services }),
		"allow-privileged":         "true",
		// Each call of a webhook then goes to a current endpoint, and not over an old connection.
		"enable-aggregator-routing": "true",

		"authorization-mode":          "Node,RBAC",
		"enable-bootstrap-token-auth": "true",
		"encryption-provider-config":  encryptionConfig,

		"client-ca-file":                nodefs.CACert,
		"tls-cert-file":                 nodefs.APIServer.File(),
		"tls-private-key-file":          nodefs.APIServer.File(),
		"kubelet-certificate-authority": nodefs.CACert,
		"kubelet-client-certificate":    nodefs.KubeletClient.File(),
		"kubelet-client-key":            nodefs.KubeletClient.File(),
		// A node's name is in no DNS.
		"kubelet-preferred-address-types": "InternalIP",

		"service-account-issuer":           "https://kubernetes.default.svc." + nodefs.ClusterDomain,
		"service-account-key-file":         keys.accounts,
		"service-account-signing-key-file": nodefs.ServiceAccountKey,

		"requestheader-client-ca-file":       nodefs.FrontProxyCACert,
		"requestheader-allowed-names":        pki.FrontProxyUser,
		"requestheader-username-headers":     "X-Remote-User",
		"requestheader-group-headers":        "X-Remote-Group",
		"requestheader-extra-headers-prefix": "X-Remote-Extra-",
		"proxy-client-cert-file":             nodefs.FrontProxyClient.File(),
		"proxy-client-key-file":              nodefs.FrontProxyClient.File(),
	}.With(n.Config.APIServer.Flags)
	// A user who adds a plugin does not mean to drop this one.
	const plugins = "enable-admission-plugins"
	flags[plugins] = strings.TrimSuffix("NodeRestriction,"+flags[plugins], ",")
	return flags
}

func joinRanges(n *plan.Node, pick func(addrs.Family) netip.Prefix) string {
	var ranges []string
	for _, family := range n.Addresses.Families() {
		ranges = append(ranges, pick(family).String())
	}
	return strings.Join(ranges, ",")
}

func newAPIServer(n *plan.Node, keys keyFiles, admin kubernetes.Interface, store *etcd.Member, c controllers) (run func(ctx context.Context, isNew bool) error, err error) {
	o := options.NewServerRunOptions()
	admission.Register(o.Admission.GenericAdmission, n.Config)
	admission.KeepDiverted(o.Admission.GenericAdmission)
	membership.Guard(o.Admission.GenericAdmission, n, admin, store.Retire)
	if err := component.SetFlags(component.FlagSet(o.Flags()), "apiServer", apiServerFlags(n, keys)); err != nil {
		return nil, err
	}
	globals := o.GenericServerRunOptions.ComponentGlobalsRegistry
	if err := errors.Join(globals.Set(), logsapi.ValidateAndApply(o.Logs, utilfeature.DefaultFeatureGate)); err != nil {
		return nil, fmt.Errorf("apiServer.flags: %w", err)
	}
	// The components would log the warnings that they send each other.
	rest.SetDefaultWarningHandler(rest.NoWarnings{})
	return func(ctx context.Context, isNew bool) error {
		completed, err := o.Complete(ctx)
		if err != nil {
			return err
		}
		if err := errors.Join(completed.Validate()...); err != nil {
			return err
		}
		utilfeature.DefaultMutableFeatureGate.AddMetrics()
		globals.AddMetrics()
		return serveAPI(ctx, n, admin, completed, c, isNew)
	}, nil
}

// serveAPI is upstream's Run, with the metrics API and membership added, and less to wait for.
func serveAPI(ctx context.Context, n *plan.Node, admin kubernetes.Interface, o options.CompletedOptions, c controllers, isNew bool) (err error) {
	if o.InformerName, err = cache.NewInformerName("kube-apiserver"); err != nil {
		return err
	}
	if err := etcd.ShareConnection(); err != nil {
		return err
	}
	config, err := app.NewConfig(o)
	if err != nil {
		return err
	}
	generic := config.KubeAPIs.ControlPlane.Generic
	generic.SkipOpenAPIInstallation = true
	narrowOpenAPI(config)
	addHooks := displaceHooks(generic, n, isNew)
	finishStreams(&config.Aggregator.GenericConfig.Config)
	wakeOnWrites(&config.Aggregator.GenericConfig.Config)
	metrics.Announce(&config.Aggregator.GenericConfig.Config)
	nodes := config.KubeAPIs.ControlPlane.VersionedInformers.Core().V1().Nodes().Informer()
	if err := membership.Gate(&config.Aggregator.GenericConfig.Config, nodes, n, admin); err != nil {
		return err
	}
	roles := config.KubeAPIs.ControlPlane.VersionedInformers.Rbac().V1().ClusterRoles().Informer()
	if err := logins.Gate(&config.Aggregator.GenericConfig.Config, roles, n); err != nil {
		return err
	}
	completed, err := config.Complete()
	if err != nil {
		return err
	}
	aggregator, err := app.CreateServerChain(completed)
	if err != nil {
		return err
	}
	builtIn, ok := aggregator.GenericAPIServer.NextDelegate().(*server.GenericAPIServer)
	if !ok {
		return errors.New("the aggregator does not lead to the built-in APIs")
	}
	dropRouteExpressions(builtIn.Handler.GoRestfulContainer)
	if err := metrics.Install(builtIn, config.KubeAPIs.ControlPlane.VersionedInformers); err != nil {
		return fmt.Errorf("add the metrics API: %w", err)
	}
	if err := errors.Join(addHooks(aggregator.GenericAPIServer), serveOpenAPIOnDemand(builtIn, generic), serveComponentStatuses(builtIn, c, o.Etcd.StorageConfig)); err != nil {
		return err
	}
	prepared, err := aggregator.PrepareRun()
	if err != nil {
		return err
	}
	forgetDefinitions(generic.OpenAPIV3Config)
	return prepared.Run(ctx)
}

// finishStreams keeps the server's close of an exec or attach from cutting off a slow client.
func finishStreams(c *server.Config) {
	chain := c.BuildHandlerChainFunc
	c.BuildHandlerChainFunc = func(authorized http.Handler, c *server.Config) http.Handler {
		return chain(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			linger.Upgrade(r)
			authorized.ServeHTTP(w, r)
		}), c)
	}
}
