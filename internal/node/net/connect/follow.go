package connect

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/vishvananda/netlink"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"kelp/internal/node/net/cni"
	"kelp/internal/node/net/divert"
	"kelp/internal/sys/pointtopoint"
)

const (
	retryDelay = time.Second
	// pause keeps a controller that undoes each diversion from causing a storm of writes.
	pause = 20 * time.Millisecond
)

func (c *controller) wake() {
	select {
	case c.changed <- struct{}{}:
	default:
	}
}

// note passes over all changes while the cluster has no program.
func (c *controller) note(obj any) {
	var marked bool
	switch obj := obj.(type) {
	case *discoveryv1.EndpointSlice:
		marked = isProgram(obj) || divert.Is(obj)
	case *corev1.Node:
		marked = obj.Name == c.node.Name && obj.Annotations[cni.ProgramsAnnotation] != ""
	}
	if marked || c.busy.Load() {
		c.wake()
	}
}

// follow runs a round at the start and after each change, until ctx ends.
func (c *controller) follow(ctx context.Context) {
	for ctx.Err() == nil {
		round, cancel := context.WithTimeout(ctx, callTime)
		err := errors.Join(c.sweep(ctx), c.syncServices(round), c.announce(round))
		cancel()
		var retry <-chan time.Time
		if err != nil && ctx.Err() == nil {
			klog.FromContext(ctx).Error(err, "Cannot follow the programs of kelp connect; will retry")
			retry = time.After(retryDelay)
		}
		select {
		case <-ctx.Done():
		case <-retry:
		case <-c.changed:
			time.Sleep(pause)
		}
	}
}

// sweep detaches the programs whose links are gone, and watches the links of the rest.
func (c *controller) sweep(ctx context.Context) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	programs, err := cni.NodeState.Programs()
	if err != nil {
		return err
	}
	// The watch starts first, so that a link is either missed below or seen to go.
	if len(programs) > 0 && c.stopWatch == nil {
		ctx, stop := context.WithCancel(ctx)
		if err := pointtopoint.OnRemoval(ctx, c.wake); err != nil {
			stop()
			return err
		}
		c.stopWatch = stop
	}
	left := len(programs)
	for _, a := range programs {
		_, err := netlink.LinkByName(a.Link)
		if _, gone := errors.AsType[netlink.LinkNotFoundError](err); gone {
			left, err = left-1, cni.NodeState.DetachProgram(ctx, a.Link)
		}
		if err != nil {
			return err
		}
	}
	if left == 0 && c.stopWatch != nil {
		c.stopWatch()
		c.stopWatch = nil
	}
	return nil
}

// announce tells the other nodes of this one's programs, which have no Pods by which policies could know them.
func (c *controller) announce(ctx context.Context) error {
	node, err := c.nodes.Get(c.node.Name)
	if c.node.Member == nil || err != nil {
		return nil // A Node that comes later is a change.
	}
	programs, err := cni.NodeState.Programs()
	if err != nil {
		return err
	}
	var text string
	var value any // With none, the patch removes the annotation.
	if len(programs) > 0 {
		data, err := json.Marshal(programs)
		if err != nil {
			return err
		}
		text, value = string(data), string(data)
	}
	if node.Annotations[cni.ProgramsAnnotation] == text {
		return nil
	}
	patch, err := json.Marshal(map[string]any{"metadata": map[string]any{"annotations": map[string]any{cni.ProgramsAnnotation: value}}})
	if err != nil {
		return err
	}
	admin, err := c.admin()
	if err != nil {
		return err
	} else if _, err := admin.CoreV1().Nodes().Patch(ctx, node.Name, types.MergePatchType, patch, metav1.PatchOptions{}); err != nil {
		return fmt.Errorf("announce the node's programs: %w", err)
	}
	return nil
}
