// Package flannel makes a node a member of a Flannel network with the VXLAN
// backend, in flanneld's place. The kernel's VXLAN device is in the node. Its
// packets leave as any UDP does, and the agent brings in what reaches the
// host's port.
package flannel

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	corelisters "k8s.io/client-go/listers/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"kelp/internal/contract/mixed/mixedapi"
	"kelp/internal/contract/plan"
	"kelp/internal/node/net/cni"
)

const (
	retryDelay = time.Second
	// repairPeriod bounds how long a change by another hand lasts.
	repairPeriod = time.Minute
	apiTimeout   = 10 * time.Second
)

// Member keeps one node on the network.
type Member struct {
	Node *plan.Node
	API  kubernetes.Interface

	// slice is what the device and the pods' plugin were last set up for.
	slice   netip.Prefix
	outcome atomic.Pointer[error]
}

// Check succeeds once pods can start and the other nodes can find them.
func (m *Member) Check(context.Context) error {
	if err := m.outcome.Load(); err != nil {
		return *err
	}
	return errors.New("the nodes are not listed yet")
}

// Run follows the cluster's nodes until ctx ends.
func (m *Member) Run(ctx context.Context, factory informers.SharedInformerFactory) error {
	if err := addDevice(m.Node.Mixed); err != nil {
		return err
	}
	changed := make(chan struct{}, 1)
	note := func(any) {
		select {
		case changed <- struct{}{}:
		default:
		}
	}
	nodes := factory.Core().V1().Nodes()
	_, err := nodes.Informer().AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: note, DeleteFunc: note, UpdateFunc: func(before, after any) {
		if a, b := before.(*corev1.Node), after.(*corev1.Node); a.Spec.PodCIDR != b.Spec.PodCIDR || !maps.Equal(a.Annotations, b.Annotations) {
			note(nil)
		}
	}})
	if err != nil {
		return err
	}
	factory.Start(ctx.Done())
	// Half a cache would cut off the other half of the nodes.
	for cache.WaitForCacheSync(ctx.Done(), nodes.Informer().HasSynced) && ctx.Err() == nil {
		next := repairPeriod
		err := m.sync(ctx, nodes.Lister())
		if m.outcome.Store(&err); err != nil {
			klog.ErrorS(err, "Not on Flannel's network; will retry")
			next = retryDelay
		}
		select {
		case <-ctx.Done():
		case <-changed:
		case <-time.After(next):
		}
	}
	return nil
}

func (m *Member) sync(ctx context.Context, nodes corelisters.NodeLister) error {
	node, err := nodes.Get(m.Node.Name)
	if err != nil {
		return err
	}
	self, err := m.self(node)
	if err != nil {
		return err
	}
	all, err := nodes.List(labels.Everything())
	if err != nil {
		return err
	}
	if err := setPeers(self, peersOf(self, m.Node.Mixed.Pods, all)); err != nil {
		return err
	}
	if self.Slice != m.slice {
		if err := guard(ctx, m.Node.Mixed, self.Slice); err != nil {
			return err
		}
		// A peer with no network card in its way sends TCP in bursts far over its MTU.
		if err := cni.InstallOn(m.Node.MTU, m.Node.Mixed.MTU-overhead, self.Slice); err != nil {
			return err
		}
		m.slice = self.Slice
	}
	if announced, _ := mixedapi.ReadPeer(node); announced != self {
		return m.announce(ctx, self)
	}
	return nil
}

func (m *Member) self(node *corev1.Node) (mixedapi.Peer, error) {
	f, slice := m.Node.Mixed, mixedapi.SliceOf(node)
	if !slice.IsValid() {
		return mixedapi.Peer{}, fmt.Errorf("the cluster has given the node %s no podCIDR, which its controller manager does with --allocate-node-cidrs", node.Name)
	}
	if !holds(f.Pods, slice) {
		return mixedapi.Peer{}, fmt.Errorf("the node's podCIDR %s is outside the pod range %s; delete the node, and join with Flannel's Network as network.podCIDR", slice, f.Pods)
	}
	// It follows from the slice, so it is unique, and outlasts a restart.
	a := slice.Addr().As4()
	return mixedapi.Peer{Slice: slice, Host: f.Address, MAC: [6]byte{0x6a, 2, a[0], a[1], a[2], a[3]}, VNI: f.VNI}, nil
}

// peersOf leaves out a node that would draw traffic which is not for its pods.
func peersOf(self mixedapi.Peer, pods netip.Prefix, nodes []*corev1.Node) []mixedapi.Peer {
	var peers []mixedapi.Peer
	for _, node := range nodes {
		if p, err := mixedapi.ReadPeer(node); err == nil && holds(pods, p.Slice) && !p.Slice.Overlaps(self.Slice) && p.Host != self.Host && p.MAC != self.MAC {
			peers = append(peers, p)
		}
	}
	return peers
}

func holds(whole, part netip.Prefix) bool {
	return whole.Contains(part.Addr()) && whole.Bits() <= part.Bits()
}

func (m *Member) announce(ctx context.Context, self mixedapi.Peer) error {
	now := metav1.Now()
	patch, err := json.Marshal(map[string]any{
		"metadata": map[string]any{"annotations": self.Annotations()},
		"status": map[string]any{"conditions": []corev1.NodeCondition{{
			Type: corev1.NodeNetworkUnavailable, Status: corev1.ConditionFalse, LastHeartbeatTime: now, LastTransitionTime: now,
			Reason: "KelpIsUp", Message: "kelp connects this node to Flannel's network",
		}}},
	})
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	if _, err := m.API.CoreV1().Nodes().PatchStatus(ctx, m.Node.Name, patch); err != nil {
		return fmt.Errorf("give the node Flannel's annotations: %w", err)
	}
	return nil
}
