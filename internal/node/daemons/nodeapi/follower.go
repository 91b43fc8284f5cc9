package nodeapi

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"sync"
	"time"

	"github.com/containerd/containerd/v2/core/images"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/informers"
	listers "k8s.io/client-go/listers/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"kelp/internal/contract/member"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/containerd/image"
	"kelp/internal/node/daemons/nodeapi/nodetls"
	"kelp/internal/sys/health"
)

// Follower repeats on its node the loads and removals that the node has missed. It asks
// the control-plane nodes at the start, and when their Nodes show a reason to.
type Follower struct {
	node *plan.Node
	// Listed is closed once pods that need a missed image would wait for it, and
	// Tried once the first round has ended.
	Listed, Tried chan struct{}

	factory informers.SharedInformerFactory
	nodes   listers.NodeLister
	synced  cache.DoneChecker
	wake    chan struct{}
	// round is held during each.
	round sync.Mutex

	mu      sync.Mutex
	failure error
}

// NewFollower makes the follower of a node.
func NewFollower(n *plan.Node, factory informers.SharedInformerFactory) (*Follower, error) {
	f := &Follower{node: n, factory: factory, Listed: make(chan struct{}), Tried: make(chan struct{}), wake: make(chan struct{}, 1)}
	if !n.Role.HasJoined() {
		close(f.Listed)
		close(f.Tried)
	}
	if n.Member == nil {
		return f, nil
	}
	nodes := factory.Core().V1().Nodes()
	f.nodes, f.synced = nodes.Lister(), nodes.Informer().HasSyncedChecker()
	wake := func(before, after any) {
		if f.reason(before) != f.reason(after) {
			select {
			case f.wake <- struct{}{}:
			default:
			}
		}
	}
	_, err := nodes.Informer().AddEventHandler(cache.ResourceEventHandlerFuncs{UpdateFunc: wake, DeleteFunc: func(gone any) { wake(gone, nil) }})
	return f, err
}

// reason changes when a Node shows that there may be something to catch up on.
func (f *Follower) reason(object any) string {
	node, ok := object.(*corev1.Node)
	if !ok || node.Annotations[member.ControlPlaneAnnotation] == "" {
		return ""
	}
	return fmt.Sprint(node.Annotations[changedAnnotation], " ", node.Annotations[RegistryAnnotation], " ", isAway(node))
}

// Run follows until ctx ends.
func (f *Follower) Run(ctx context.Context) error {
	if f.nodes == nil {
		<-ctx.Done()
		return nil
	}
	listed, tried := func() {}, func() {}
	if f.node.Role.HasJoined() {
		listed, tried = sync.OnceFunc(func() { close(f.Listed) }), sync.OnceFunc(func() { close(f.Tried) })
	}
	f.factory.Start(ctx.Done())
	for pause := time.Second; ctx.Err() == nil; {
		var retry <-chan time.Time
		if err := f.catchUp(ctx, listed); err != nil {
			klog.ErrorS(err, "Cannot get the cluster's images; will retry")
			retry, pause = time.After(pause), min(2*pause, 5*time.Minute)
		} else {
			pause = time.Second
		}
		listed()
		tried()
		select {
		case <-ctx.Done():
		case <-f.wake:
		case <-retry:
		}
	}
	return nil
}

// Check is for kelp status.
func (f *Follower) Check(context.Context) health.Report {
	f.mu.Lock()
	defer f.mu.Unlock()
	r := f.checkReplicas()
	if f.failure != nil {
		r.Add(health.Warning("this node lacks images that were loaded into the cluster, and keeps trying: %v", f.failure))
	}
	return r
}

// An offer is a change, and the node that has its image.
type offer struct {
	image.Change
	from target
}

func (f *Follower) catchUp(ctx context.Context, listed func()) error {
	if f.nodes == nil {
		return nil
	}
	select {
	case <-f.synced.Done():
	case <-ctx.Done():
		return ctx.Err()
	}
	f.round.Lock()
	defer f.round.Unlock()
	transport := nodetls.Transport(nodefs.Kubelet)
	defer transport.CloseIdleConnections()
	missed, unasked := f.missed(ctx, transport)
	var awaited []string
	for _, o := range missed {
		if !o.Removed {
			awaited = append(awaited, o.Name)
		}
	}
	var errs []error
	// With no answer, what was awaited before still is.
	if unasked == nil || len(awaited) > 0 {
		errs = append(errs, image.SetAwaited(awaited))
	}
	listed()
	for _, o := range missed {
		errs = append(errs, f.repeat(ctx, transport, o))
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.failure = errors.Join(errs...)
	return errors.Join(f.failure, unasked)
}

func (f *Follower) repeat(ctx context.Context, transport http.RoundTripper, o offer) (err error) {
	if o.Removed {
		_, err = image.Remove(ctx, []string{o.Name}, o.Stamp)
		return err
	}
	if _, err = image.Adopt(ctx, f.node, []images.Image{{Name: o.Name, Target: o.Target}}, func(ctx context.Context, part ocispec.Descriptor) (io.ReadCloser, error) {
		return o.from.open(ctx, transport, http.MethodGet, partPath+"?"+url.Values{"image": {o.Name}, "digest": {part.Digest.String()}}.Encode(), nil)
	}, o.Stamp); err != nil {
		image.FailAwaited(o.Name, err)
	}
	return err
}

// missed asks the control-plane nodes, and fails if none of them answers.
func (f *Follower) missed(ctx context.Context, transport http.RoundTripper) ([]offer, error) {
	servers, err := f.servers()
	if err != nil || len(servers) == 0 {
		return nil, err
	}
	changes, errs := make([][]image.Change, len(servers)), make([]error, len(servers))
	var calls sync.WaitGroup
	for i, server := range servers {
		calls.Go(func() {
			if err := server.decode(ctx, transport, http.MethodGet, changesPath, nil, &changes[i]); err != nil && !errors.Is(err, errOlder) {
				errs[i] = fmt.Errorf("ask %s: %w", server.name, err)
			}
		})
	}
	calls.Wait()
	if !slices.Contains(errs, nil) {
		return nil, errors.Join(errs...)
	}
	newest := map[string]offer{}
	for i, server := range servers {
		for _, c := range changes[i] {
			if other, ok := newest[c.Name]; !ok || c.Time > other.Time {
				newest[c.Name] = offer{c, server}
			}
		}
	}
	if len(newest) == 0 {
		return nil, nil
	}
	loaded, err := image.Loaded(ctx)
	if err != nil {
		return nil, err
	}
	return slices.DeleteFunc(slices.Collect(maps.Values(newest)), func(o offer) bool { return !o.Missed(loaded) }), nil
}

// servers lists the other control-plane nodes that may answer, and finds the cluster's registry.
func (f *Follower) servers() (servers []target, _ error) {
	nodes, err := f.nodes.List(labels.Everything())
	for _, node := range nodes {
		m, ok := member.FromNode(node.Name, node.Annotations)
		if !ok || !m.ControlPlane() || m.Name == f.node.Name {
			continue
		}
		server := target{name: m.Name, addr: f.node.Addresses.IPv4.Node(m.Index)}
		if !isAway(node) {
			servers = append(servers, server)
		}
	}
	return servers, errors.Join(err, f.followReplicas())
}
