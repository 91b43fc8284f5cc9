// Package balancer gives each LoadBalancer an address of its own. Once that is in
// the Service's status, kube-proxy serves it on every node, so no node is needed for
// it. Package publish opens the Service's ports on the hosts.
package balancer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/time/rate"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"

	"kelp/internal/contract/addrs"
	"kelp/internal/node/net/kubeaddr"
)

const component = "kelp-balancer"

type controller struct {
	addresses addrs.Plan
	api       kubernetes.Interface
	events    record.EventRecorder
	// writes paces those of each Service's status. Another controller may put its own back at once, for ever.
	writes map[serviceKey]*rate.Limiter
}

type serviceKey struct {
	cache.ObjectName
	uid types.UID
}

func keyOf(s *corev1.Service) serviceKey { return serviceKey{cache.MetaObjectToName(s), s.UID} }

const writeEvery, writeBurst = 30 * time.Second, 4

// Run keeps the LoadBalancers' addresses until ctx ends. A cluster needs only one to run.
func Run(ctx context.Context, addresses addrs.Plan, api kubernetes.Interface) error {
	events := record.NewBroadcaster(record.WithContext(ctx))
	events.StartRecordingToSink(&typedcorev1.EventSinkImpl{Interface: api.CoreV1().Events("")})
	c := &controller{addresses: addresses, api: api, events: events.NewRecorder(scheme.Scheme, corev1.EventSource{Component: component})}

	// Each round looks at all of them, so the queue has only one key.
	rounds := workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[struct{}](100*time.Millisecond, 30*time.Second))
	context.AfterFunc(ctx, rounds.ShutDown)
	again := func(any) { rounds.Add(struct{}{}) }
	factory := informers.NewSharedInformerFactoryWithOptions(api, 0, informers.WithTweakListOptions(func(o *metav1.ListOptions) {
		o.FieldSelector = "spec.type=" + string(corev1.ServiceTypeLoadBalancer)
	}))
	services := factory.Core().V1().Services()
	if _, err := services.Informer().AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: again, DeleteFunc: again, UpdateFunc: func(_, s any) { again(s) }}); err != nil {
		return err
	}
	factory.Start(ctx.Done())
	if !cache.WaitForCacheSync(ctx.Done(), services.Informer().HasSynced) {
		return nil
	}
	for again(nil); ; {
		key, ended := rounds.Get()
		if ended {
			return nil
		}
		all, err := services.Lister().List(labels.Everything())
		if err == nil {
			err = c.sync(ctx, all)
		}
		if err != nil && ctx.Err() == nil {
			klog.ErrorS(err, "Cannot give every LoadBalancer an address; will retry")
			rounds.AddRateLimited(key)
		} else {
			rounds.Forget(key)
		}
		rounds.Done(key)
	}
}

// sync gives the LoadBalancers among services their addresses, and frees all others.
func (c *controller) sync(ctx context.Context, services []*corev1.Service) error {
	pool, err := readPool(ctx, c.addresses, c.api.NetworkingV1().IPAddresses())
	if err != nil {
		return err
	}
	var errs []error
	earlier := c.writes
	c.writes = map[serviceKey]*rate.Limiter{}
	for _, s := range kubeaddr.Balancers(c.addresses, services) {
		c.writes[keyOf(s)] = cmp.Or(earlier[keyOf(s)], rate.NewLimiter(rate.Every(writeEvery), writeBurst))
		if err := c.assign(ctx, pool, s); err != nil {
			c.events.Event(s, corev1.EventTypeWarning, "NoAddress", err.Error())
			errs = append(errs, fmt.Errorf("%s/%s: %w", s.Namespace, s.Name, err))
		}
	}
	return errors.Join(append(errs, pool.freeUnused(ctx))...)
}

func (c *controller) assign(ctx context.Context, pool *pool, s *corev1.Service) error {
	families := slices.DeleteFunc(c.addresses.Families(), func(f addrs.Family) bool { return !slices.Contains(s.Spec.IPFamilies, familyName(f)) })
	if len(families) > 1 && s.Spec.IPFamilies[0] == corev1.IPv6Protocol {
		slices.Reverse(families)
	}
	own, err := pool.reserve(ctx, s, families)
	if err != nil {
		return err
	}
	var status corev1.LoadBalancerStatus
	for _, a := range own {
		status.Ingress = append(status.Ingress, corev1.LoadBalancerIngress{IP: a.String(), IPMode: new(corev1.LoadBalancerIPModeVIP)})
	}
	if equality.Semantic.DeepEqual(status, s.Status.LoadBalancer) {
		return nil
	}
	writes := c.writes[keyOf(s)]
	if writes.Tokens() < 1 {
		return errors.New("another controller keeps replacing the Service's address; upgrade the first node if it runs an older kelp, or give the Service that controller's loadBalancerClass")
	}
	s = s.DeepCopy()
	s.Status.LoadBalancer = status
	_, err = c.api.CoreV1().Services(s.Namespace).UpdateStatus(ctx, s, metav1.UpdateOptions{FieldManager: component})
	// Either means that a change is on its way to the cache, and another round with it.
	if apierrors.IsConflict(err) || apierrors.IsNotFound(err) {
		return nil
	} else if err != nil {
		return fmt.Errorf("set the status: %w", err)
	}
	writes.Allow()
	if asked := s.Spec.LoadBalancerIP; asked != "" && !slices.ContainsFunc(own, func(a netip.Addr) bool { return a.String() == asked }) {
		c.events.Eventf(s, corev1.EventTypeWarning, "LoadBalancerIPIgnored", "kelp chooses the address itself, so the Service has %s and not %s", own[0], asked)
	}
	return nil
}

func familyName(f addrs.Family) corev1.IPFamily {
	if f.Services.Addr().Is4() {
		return corev1.IPv4Protocol
	}
	return corev1.IPv6Protocol
}
