// Package connect is the node's side of kelp connect. It gives a program's link a pod's
// place in the network, makes the program a Service's endpoint if it asks, and undoes both
// when the link is gone. All that it must undo is recorded with the link or in the API, so
// that it is also undone after a crash.
package connect

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	corelisters "k8s.io/client-go/listers/core/v1"
	discoverylisters "k8s.io/client-go/listers/discovery/v1"
	"k8s.io/client-go/tools/cache"

	"kelp/internal/contract/connect"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/component/client"
	"kelp/internal/node/net/cni"
	"kelp/internal/sys/unixsock"
)

// callTime bounds an attachment, and each round of calls to the API.
const callTime = 30 * time.Second

type controller struct {
	node *plan.Node
	// admin makes its client when it is first needed.
	admin      func() (*kubernetes.Clientset, error)
	namespaces corelisters.NamespaceLister
	nodes      corelisters.NodeLister
	slices     discoverylisters.EndpointSliceLister

	changed chan struct{}
	// busy is set while the last round found anything to look after.
	busy atomic.Bool

	// mu is held while programs come and go, and apiMu during a round of writes to the API.
	mu, apiMu sync.Mutex
	// stopWatch ends the watch on links, which runs only while there are programs.
	stopWatch func()
}

// Run serves until ctx ends. On a worker it only ends the connections that a diversion outdates.
func Run(ctx context.Context, n *plan.Node, factory informers.SharedInformerFactory) error {
	if err := cutDivertedFlows(ctx, factory); err != nil {
		return err
	} else if n.Role.IsWorker() {
		factory.Start(ctx.Done())
		<-ctx.Done()
		return nil
	}
	namespaces, nodes, slices := factory.Core().V1().Namespaces(), factory.Core().V1().Nodes(), factory.Discovery().V1().EndpointSlices()
	c := &controller{
		node: n, namespaces: namespaces.Lister(), nodes: nodes.Lister(), slices: slices.Lister(), changed: make(chan struct{}, 1),
		admin: sync.OnceValues(func() (*kubernetes.Clientset, error) { return client.New(nodefs.Admin) }),
	}
	handler := cache.ResourceEventHandlerFuncs{AddFunc: c.note, DeleteFunc: c.note, UpdateFunc: func(_, now any) { c.note(now) }}
	for _, informer := range []cache.SharedIndexInformer{nodes.Informer(), slices.Informer()} {
		if _, err := informer.AddEventHandler(handler); err != nil {
			return err
		}
	}
	dir, err := os.Open(nodefs.Sockets)
	if err != nil {
		return err
	}
	defer dir.Close()
	listener, err := unixsock.Listen(dir, nodefs.ConnectSocketName)
	if err != nil {
		return err
	}
	defer listener.Close()
	factory.Start(ctx.Done())
	if cache.WaitForCacheSync(ctx.Done(), nodes.Informer().HasSynced, slices.Informer().HasSynced) {
		go unixsock.Serve(listener, func(conn *net.UnixConn) { c.answer(ctx, conn) })
		c.follow(ctx)
	}
	return nil
}

func (c *controller) answer(ctx context.Context, conn *net.UnixConn) {
	// Only a process outside the node, as the keeper is, has no PID in it.
	if peer, err := unixsock.Peer(conn); err != nil || peer.Pid != 0 {
		return
	}
	// If this fails the host has given up, and the link goes.
	_ = connect.Call.Answer(conn, func(request connect.Request) (connect.Reply, error) {
		ctx, cancel := context.WithTimeout(ctx, callTime)
		defer cancel()
		defer c.wake()
		reply, err := c.attach(ctx, request)
		if err != nil {
			return connect.Reply{Failure: err.Error()}, nil
		}
		return reply, nil
	})
}

func (c *controller) attach(ctx context.Context, request connect.Request) (connect.Reply, error) {
	reply := connect.Reply{DNS: c.node.Addresses.IPv4.DNSService()}
	a := cni.Attachment{Link: request.Link, Namespace: request.Namespace, Program: &cni.Program{Labels: request.Labels}}
	err := c.check(ctx, request)
	if err == nil && request.Serve != "" {
		err = c.prepareToServe(ctx, a, request.Serve)
	}
	if err == nil {
		reply.Addrs, err = c.add(ctx, a)
	}
	if err != nil || request.Serve == "" {
		return reply, err
	}
	for _, p := range a.Program.Ports {
		reply.Ports = append(reply.Ports, p.Port)
	}
	return reply, c.syncServices(ctx)
}

func (c *controller) check(ctx context.Context, request connect.Request) error {
	if !connect.IsLink(request.Link) {
		return fmt.Errorf("%q is not the name of a program's link", request.Link)
	} else if errs := metavalidation.ValidateLabels(request.Labels, field.NewPath("--labels")); len(errs) > 0 {
		return errs[0]
	} else if _, err := c.namespaces.Get(request.Namespace); err == nil {
		return nil
	}
	// It may be too new for the cache.
	admin, err := c.admin()
	if err == nil {
		_, err = admin.CoreV1().Namespaces().Get(ctx, request.Namespace, metav1.GetOptions{})
	}
	if apierrors.IsNotFound(err) {
		return fmt.Errorf("--namespace: the cluster has no namespace %q", request.Namespace)
	} else if err != nil {
		return fmt.Errorf("--namespace: %w", err)
	}
	return nil
}

// add puts a program on the network, unless another has just begun to serve its Service.
func (c *controller) add(ctx context.Context, a cni.Attachment) ([]connect.Addr, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if served, err := servesHere(a.Namespace, a.Program.Service); err != nil {
		return nil, err
	} else if served {
		return nil, errServed(a.Program.Service, c.node.Name)
	}
	var podSlices []netip.Prefix
	for _, f := range c.node.Addresses.Families() {
		podSlices = append(podSlices, f.PodSlice(c.node.Index))
	}
	addrs, err := cni.NodeState.AttachProgram(ctx, a, podSlices)
	if err != nil {
		return nil, errors.Join(err, cni.NodeState.DetachProgram(ctx, a.Link))
	}
	return addrs, nil
}
