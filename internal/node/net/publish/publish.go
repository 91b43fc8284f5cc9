// Package publish opens the cluster's ports on the host. It turns NodePorts,
// LoadBalancers and hostPorts into the set of listeners that the network agent
// should hold, and the agent's answers into events. It keeps no state of its own,
// so either side may restart at any time.
package publish

import (
	"context"
	"errors"
	"path/filepath"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	corelisters "k8s.io/client-go/listers/core/v1"
	discoverylisters "k8s.io/client-go/listers/discovery/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/contract/ports"
	"kelp/internal/node/net/cni"
)

const retryDelay = time.Second

type controller struct {
	node     *plan.Node
	services corelisters.ServiceLister
	pods     corelisters.PodLister
	slices   discoverylisters.EndpointSliceLister
	agent    *ports.Client

	// results is the agent's latest report, by listener.
	results atomic.Pointer[map[string]ports.Result]
	// sent is nil until the agent has been given a set.
	sent      []ports.Listener
	announcer announcer
}

// Run keeps the host's listeners in step with the cluster until ctx ends.
func Run(ctx context.Context, n *plan.Node, client kubernetes.Interface, factory informers.SharedInformerFactory) error {
	return run(ctx, n, client, factory, filepath.Join(nodefs.Sockets, nodefs.AgentSocketName))
}

func run(ctx context.Context, n *plan.Node, client kubernetes.Interface, factory informers.SharedInformerFactory, socket string) error {
	services, pods, endpointSlices := factory.Core().V1().Services(), factory.Core().V1().Pods(), factory.Discovery().V1().EndpointSlices()
	events := record.NewBroadcaster(record.WithContext(ctx))
	defer events.Shutdown()
	events.StartRecordingToSink(&typedcorev1.EventSinkImpl{Interface: client.CoreV1().Events("")})
	c := &controller{
		node: n, agent: ports.NewClient(socket),
		services: services.Lister(), pods: pods.Lister(), slices: endpointSlices.Lister(),
		announcer: announcer{node: n, recorder: events.NewRecorder(scheme.Scheme, corev1.EventSource{Component: "kelp-publish", Host: n.Name})},
	}
	c.results.Store(new(map[string]ports.Result))

	listeners := make(signal, 1)
	note := func(object any) {
		if c.matters(object) {
			listeners.raise()
		}
	}
	var synced []cache.InformerSynced
	for _, informer := range []cache.SharedIndexInformer{services.Informer(), pods.Informer(), endpointSlices.Informer()} {
		handler := cache.ResourceEventHandlerFuncs{AddFunc: note, DeleteFunc: note, UpdateFunc: func(before, after any) { note(before); note(after) }}
		if _, err := informer.AddEventHandler(handler); err != nil {
			return err
		}
		synced = append(synced, informer.HasSynced)
	}
	factory.Start(ctx.Done())
	// The agent keeps the last set meanwhile; half a set would close ports.
	if !cache.WaitForCacheSync(ctx.Done(), synced...) {
		return nil
	}

	var loop sync.WaitGroup
	loop.Go(func() { listeners.follow(ctx, c.syncListeners) })
	c.agent.Run(ctx, func(report []ports.Result) {
		results := map[string]ports.Result{}
		for _, r := range report {
			results[r.ID] = r
		}
		c.results.Store(&results)
		note(nil)
	})
	loop.Wait()
	return nil
}

// matters reports whether a change of object can change a listener. Most pods,
// Services and endpoints cannot.
func (c *controller) matters(object any) bool {
	switch o := object.(type) {
	case *corev1.Pod:
		return hasHostPorts(c.node, o)
	case *corev1.Service:
		return wantsPorts(c.node, o)
	case *discoveryv1.EndpointSlice:
		// A Service that is not yet in the cache brings a round of its own.
		s, err := c.services.Services(o.Namespace).Get(o.Labels[discoveryv1.LabelServiceName])
		return err == nil && balances(c.node, s) && keepsClients(s)
	}
	return true
}

// signal asks a loop for another round.
type signal chan struct{}

func (s signal) raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

func (s signal) follow(ctx context.Context, round func() error) {
	for {
		next := repeatPeriod
		if err := round(); err != nil && ctx.Err() == nil {
			klog.FromContext(ctx).Error(err, "Cannot publish ports")
			next = retryDelay
		}
		select {
		case <-ctx.Done():
			return
		case <-s:
		case <-time.After(next):
		}
	}
}

func (c *controller) syncListeners() error {
	var in cluster
	var errs [4]error
	in.services, errs[0] = c.services.List(labels.Everything())
	in.slices, errs[1] = c.slices.List(labels.Everything())
	in.pods, errs[2] = c.pods.List(labels.Everything())
	if slices.ContainsFunc(in.pods, func(pod *corev1.Pod) bool { return hasHostPorts(c.node, pod) }) {
		in.attached, errs[3] = cni.NodeState.Attachments()
	}
	if err := errors.Join(errs[:]...); err != nil {
		return err
	}
	wanted := claims(c.node, in)
	listeners := make([]ports.Listener, len(wanted))
	for i := range wanted {
		listeners[i] = wanted[i].Listener
	}
	if !reflect.DeepEqual(listeners, c.sent) {
		c.sent = listeners
		c.agent.Set(listeners)
	}
	c.announcer.announce(wanted, *c.results.Load(), time.Now())
	return nil
}
