package controlplane

import (
	"context"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/discovery/cached/memory"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/restmapper"
	"k8s.io/client-go/tools/cache"
	"k8s.io/controller-manager/pkg/clientbuilder"
	"k8s.io/klog/v2"
	kcm "k8s.io/kubernetes/cmd/kube-controller-manager/app"
	kcmconfig "k8s.io/kubernetes/cmd/kube-controller-manager/app/config"
	"k8s.io/kubernetes/cmd/kube-controller-manager/names"
)

// deferPolicyStatus takes the controller that checks the types in a ValidatingAdmissionPolicy
// out of c, and starts it once there is such a policy. From its start, that controller keeps
// the schema of every built-in type.
func deferPolicyStatus(ctx context.Context, c *kcmconfig.Config) error {
	descriptor := kcm.NewControllerDescriptors()[names.ValidatingAdmissionPolicyStatusController]
	needs := kcm.ControllerContext{ComponentConfig: c.ComponentConfig, ClientBuilder: clientbuilder.SimpleControllerClientBuilder{ClientConfig: c.Kubeconfig}}
	if !needs.IsControllerEnabled(descriptor) {
		return nil
	}
	// The first mention of a controller counts.
	c.ComponentConfig.Generic.Controllers = append([]string{"-" + descriptor.Name()}, c.ComponentConfig.Generic.Controllers...)

	api, err := needs.ClientBuilder.Client("shared-informers")
	if err != nil {
		return err
	}
	if c.ComponentConfig.KubeCloudShared.UseServiceAccountCredentials {
		needs.ClientBuilder = clientbuilder.NewDynamicClientBuilder(rest.AnonymousClientConfig(c.Kubeconfig), api.CoreV1(), metav1.NamespaceSystem)
	}
	needs.InformerFactory = informers.NewSharedInformerFactory(api, c.ComponentConfig.Generic.MinResyncPeriod.Duration)
	needs.RESTMapper = restmapper.NewDeferredDiscoveryRESTMapper(memory.NewMemCacheClient(api.Discovery()))
	start := sync.OnceFunc(func() {
		go wait.Until(needs.RESTMapper.Reset, 30*time.Second, ctx.Done())
		go wait.UntilWithContext(ctx, func(ctx context.Context) {
			controller, err := descriptor.BuildController(ctx, needs)
			if err != nil {
				klog.ErrorS(err, "Cannot start a controller; will retry", "controller", descriptor.Name())
			} else if controller != nil {
				controller.Run(ctx)
			}
		}, 5*time.Second)
	})
	policies := needs.InformerFactory.Admissionregistration().V1().ValidatingAdmissionPolicies().Informer()
	if _, err := policies.AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: func(any) { start() }}); err != nil {
		return err
	}
	needs.InformerFactory.Start(ctx.Done())
	return nil
}
