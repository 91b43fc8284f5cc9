// Package policy enforces NetworkPolicy for the pods of one node, by compiling
// the policies to nftables. Upstream's kube-network-policies judges packets in
// user space through NFQUEUE, which a host's kernel may lack. The rules stay in
// the kernel while this process is away, and no pod starts before its rules
// are in force.
package policy

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	corelisters "k8s.io/client-go/listers/core/v1"
	networkinglisters "k8s.io/client-go/listers/networking/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"kelp/internal/contract/plan"
	"kelp/internal/node/net/cni"
	"kelp/internal/node/net/kubeaddr"
)

const (
	retryDelay   = time.Second
	verifyPeriod = 30 * time.Second
	// catchUpTime bounds how long a new pod waits for the caches.
	catchUpTime = 5 * time.Second
)

type controller struct {
	node       *plan.Node
	client     kubernetes.Interface
	pods       corelisters.PodLister
	namespaces corelisters.NamespaceLister
	nodes      corelisters.NodeLister
	policies   networkinglisters.NetworkPolicyLister

	// news is closed and replaced whenever a cache changes in a way that matters.
	news atomic.Pointer[chan struct{}]
	// begun counts the rounds of sync.
	begun atomic.Uint64

	mu       sync.Mutex
	enforcer enforcer
	// applied is the latest round that succeeded.
	applied uint64
}

// Run enforces the cluster's policies and admits new pods until ctx ends.
func Run(ctx context.Context, n *plan.Node, client kubernetes.Interface, factory informers.SharedInformerFactory) error {
	pods, namespaces, policies := factory.Core().V1().Pods(), factory.Core().V1().Namespaces(), factory.Networking().V1().NetworkPolicies()
	nodes := factory.Core().V1().Nodes()
	c := &controller{node: n, client: client, pods: pods.Lister(), namespaces: namespaces.Lister(), nodes: nodes.Lister(), policies: policies.Lister()}

	c.news.Store(new(make(chan struct{})))
	note := func(any) { close(*c.news.Swap(new(make(chan struct{})))) }
	var synced []cache.InformerSynced
	for _, informer := range []cache.SharedIndexInformer{pods.Informer(), namespaces.Informer(), nodes.Informer(), policies.Informer()} {
		_, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: note, DeleteFunc: note, UpdateFunc: func(before, after any) {
			if c.matters(before, after) {
				note(after)
			}
		}})
		if err != nil {
			return err
		}
		synced = append(synced, informer.HasSynced)
	}
	factory.Start(ctx.Done())
	// Rules from half a cache would open what the last process had closed.
	if !cache.WaitForCacheSync(ctx.Done(), synced...) {
		return nil
	}

	ctx, stop := context.WithCancel(ctx)
	var follower sync.WaitGroup
	defer follower.Wait()
	defer stop()
	follower.Go(func() { c.follow(ctx) })
	return cni.NodeState.ServeGate(ctx, c.admit)
}

// matters reports whether an object's change can change the rules.
func (c *controller) matters(before, after any) bool {
	switch now := after.(type) {
	case *corev1.Pod:
		return c.podChanged(before.(*corev1.Pod), now)
	case *corev1.Node:
		return before.(*corev1.Node).Annotations[cni.ProgramsAnnotation] != now.Annotations[cni.ProgramsAnnotation]
	}
	return true
}

// podChanged overlooks the addresses of this node's pods, which the plugin tells.
func (c *controller) podChanged(a, b *corev1.Pod) bool {
	return a.UID != b.UID || a.Spec.NodeName != b.Spec.NodeName || kubeaddr.Finished(a) != kubeaddr.Finished(b) ||
		!maps.Equal(a.Labels, b.Labels) || b.Spec.NodeName != c.node.Name && !slices.Equal(a.Status.PodIPs, b.Status.PodIPs)
}

func (c *controller) follow(ctx context.Context) {
	verify := time.NewTicker(verifyPeriod)
	defer verify.Stop()
	for {
		changed := *c.news.Load()
		var retry <-chan time.Time
		if err := c.sync(); err != nil && ctx.Err() == nil {
			klog.FromContext(ctx).Error(err, "Cannot update the network policy rules; the previous ones stay in force")
			retry = time.After(retryDelay)
		}
		select {
		case <-ctx.Done():
			return
		case <-changed:
		case <-retry:
		case <-verify.C:
			c.mu.Lock()
			c.enforcer.verify()
			c.mu.Unlock()
		}
	}
}

// admit returns once the rules account for a new pod.
func (c *controller) admit(ctx context.Context, a cni.Attachment) error {
	// A build's step has no Pod, and is in no namespace.
	if a.Name == "" && a.Program == nil {
		return c.sync()
	} else if err := c.catchUp(ctx, a); err != nil {
		return err
	}
	return c.sync()
}

// catchUp waits until the caches know what the pod's creator knew. Watches keep
// no order among each other, so the kubelet can hear of a pod before this
// controller hears of the policy that was created ahead of it.
func (c *controller) catchUp(ctx context.Context, a cni.Attachment) error {
	ctx, cancel := context.WithTimeout(ctx, catchUpTime)
	defer cancel()
	// With the API server away, the cache is the best that there is, and pods must still restart.
	var latest []networkingv1.NetworkPolicy
	if list, err := c.client.NetworkingV1().NetworkPolicies(a.Namespace).List(ctx, metav1.ListOptions{}); err == nil {
		latest = list.Items
	}
	for {
		changed := *c.news.Load()
		if latest = slices.DeleteFunc(latest, c.hasPolicy); len(latest) == 0 && c.canJudge(a) {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			if len(latest) > 0 {
				return errors.New("the node has not yet seen NetworkPolicy " + latest[0].Name)
			}
			return nil // A pod that never shows up is held to the strictest reading.
		}
	}
}

func (c *controller) hasPolicy(p networkingv1.NetworkPolicy) bool {
	cached, err := c.policies.NetworkPolicies(p.Namespace).Get(p.Name)
	return err == nil && cached.UID == p.UID && cached.Generation >= p.Generation
}

// canJudge reports whether the caches have the labels of a pod and its
// namespace, or no policy that could ask for them.
func (c *controller) canJudge(a cni.Attachment) bool {
	pod, podErr := c.pods.Pods(a.Namespace).Get(a.Name)
	_, namespaceErr := c.namespaces.Get(a.Namespace)
	if namespaceErr == nil && (a.Program != nil || podErr == nil && a.Is(string(pod.UID), pod.Annotations) && pod.Spec.NodeName == c.node.Name) {
		return true
	}
	policies, err := c.policies.List(labels.Everything())
	return err == nil && len(policies) == 0
}

// sync puts in force all that was known when it was called. Callers that queue
// behind one round share the next.
func (c *controller) sync() error {
	stale := c.begun.Load()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.applied > stale {
		return nil
	}
	round := c.begun.Add(1)
	in, err := c.snapshot()
	if err != nil {
		return err
	}
	if err := c.enforcer.apply(compile(in)); err != nil {
		return err
	}
	c.applied = round
	return nil
}

func (c *controller) snapshot() (*cluster, error) {
	policies, err := c.policies.List(labels.Everything())
	if err != nil || len(policies) == 0 {
		return &cluster{}, err
	}
	slices.SortFunc(policies, func(a, b *networkingv1.NetworkPolicy) int { return cmp.Compare(a.Name, b.Name) })
	namespaces, namespacesErr := c.namespaces.List(labels.Everything())
	pods, podsErr := c.pods.List(labels.Everything())
	nodes, nodesErr := c.nodes.List(labels.Everything())
	attached, err := cni.NodeState.Attachments()
	if err := errors.Join(namespacesErr, podsErr, nodesErr, err); err != nil {
		return nil, err
	}
	in := &cluster{policies: policies, namespaces: map[string]labels.Set{}, endpoints: append(endpoints(c.node, pods, attached), remotePrograms(c.node, nodes)...)}
	for _, ns := range namespaces {
		in.namespaces[ns.Name] = ns.Labels
	}
	return in, nil
}
