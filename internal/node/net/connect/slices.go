package connect

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"kelp/internal/node/net/cni"
	"kelp/internal/node/net/divert"
)

const (
	// manager marks the EndpointSlices of programs, and nodeAnnotation names a program's node.
	manager        = divert.Manager
	nodeAnnotation = "kelp/node"
)

func isProgram(s *discoveryv1.EndpointSlice) bool {
	return s.Labels[discoveryv1.LabelManagedBy] == manager
}

func serviceOf(s *discoveryv1.EndpointSlice) types.NamespacedName {
	return types.NamespacedName{Namespace: s.Namespace, Name: s.Labels[discoveryv1.LabelServiceName]}
}

// writes are one round's changes to EndpointSlices, in the order in which they are made.
type writes struct {
	remove, create, update []*discoveryv1.EndpointSlice
	// served is set if a program serves any Service.
	served bool
}

// planWrites gives each served Service the endpoints of its program alone, and every other
// Service its own. Every control-plane node comes to the same result, so any of them
// cleans up after one that is not ready.
func planWrites(self string, programs []cni.Attachment, existing []*discoveryv1.EndpointSlice, isReady func(node string) bool) (w writes, _ error) {
	served := map[types.NamespacedName]bool{}
	for _, a := range programs {
		if a.Program.Service != "" && isReady(self) {
			w.create = append(w.create, slicesOf(a, self)...)
			served[types.NamespacedName{Namespace: a.Namespace, Name: a.Program.Service}] = true
		}
	}
	for _, s := range existing {
		if !isProgram(s) {
			continue
		}
		node := s.Annotations[nodeAnnotation]
		if i := slices.IndexFunc(w.create, func(c *discoveryv1.EndpointSlice) bool { return c.Namespace == s.Namespace && c.Name == s.Name }); i >= 0 {
			w.create = slices.Delete(w.create, i, i+1)
		} else if node != self && isReady(node) {
			served[serviceOf(s)] = true
		} else {
			w.remove = append(w.remove, s)
		}
	}
	for _, s := range existing {
		switch {
		case isProgram(s):
		case served[serviceOf(s)] && divert.TakesTraffic(s):
			s = s.DeepCopy()
			if err := divert.Apply(s); err != nil {
				return w, err
			}
			w.update = append(w.update, s)
		case !served[serviceOf(s)] && divert.Is(s):
			s = s.DeepCopy()
			divert.Undo(s)
			w.update = append(w.update, s)
		}
	}
	w.served = len(served) > 0
	return w, nil
}

// slicesOf returns a program's EndpointSlices, one for each IP version of its Service.
func slicesOf(a cni.Attachment, node string) (all []*discoveryv1.EndpointSlice) {
	for _, addr := range a.Addrs {
		family := discoveryv1.AddressTypeIPv4
		if addr.Is6() {
			family = discoveryv1.AddressTypeIPv6
		}
		if !slices.Contains(a.Program.Families, string(family)) {
			continue
		}
		s := &discoveryv1.EndpointSlice{
			ObjectMeta: metav1.ObjectMeta{
				Namespace: a.Namespace, Name: strings.ToLower(fmt.Sprintf("%s-%s-%s", a.Program.Service, a.Link, family)),
				Labels:      map[string]string{discoveryv1.LabelServiceName: a.Program.Service, discoveryv1.LabelManagedBy: manager},
				Annotations: map[string]string{nodeAnnotation: node},
			},
			AddressType: family,
			Endpoints: []discoveryv1.Endpoint{{
				Addresses: []string{addr.String()}, NodeName: &node,
				Conditions: discoveryv1.EndpointConditions{Ready: new(true), Serving: new(true), Terminating: new(false)},
			}},
		}
		for _, p := range a.Program.Ports {
			s.Ports = append(s.Ports, discoveryv1.EndpointPort{Name: &p.Name, Protocol: new(corev1.Protocol(p.Protocol)), Port: new(int32(p.Number)), AppProtocol: p.AppProtocol})
		}
		all = append(all, s)
	}
	return all
}

func (c *controller) isReady(name string) bool {
	node, err := c.nodes.Get(name)
	return err == nil && slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
	})
}

// syncServices makes one round of writes.
func (c *controller) syncServices(ctx context.Context) error {
	c.apiMu.Lock()
	defer c.apiMu.Unlock()
	// A change that comes during the round must start another.
	c.busy.Store(true)
	programs, err := cni.NodeState.Programs()
	existing, listErr := c.slices.List(labels.Everything())
	if err := errors.Join(err, listErr); err != nil {
		return err
	}
	w, err := planWrites(c.node.Name, programs, existing, c.isReady)
	if err != nil {
		return err
	} else if len(w.remove)+len(w.create)+len(w.update) == 0 {
		c.busy.Store(w.served || len(programs) > 0)
		return nil
	}
	return c.write(ctx, w)
}

// write takes no conflict for a failure: the change behind it is on its way to the cache, and starts another round.
func (c *controller) write(ctx context.Context, w writes) error {
	admin, err := c.admin()
	if err != nil {
		return err
	}
	var errs []error
	note := func(s *discoveryv1.EndpointSlice, err error) {
		if err != nil && !apierrors.IsConflict(err) && !apierrors.IsAlreadyExists(err) && !apierrors.IsNotFound(err) {
			errs = append(errs, fmt.Errorf("change the endpoints of the Service %s: %w", serviceOf(s), err))
		}
	}
	for _, s := range w.remove {
		note(s, admin.DiscoveryV1().EndpointSlices(s.Namespace).Delete(ctx, s.Name, metav1.DeleteOptions{}))
	}
	for _, s := range w.create {
		_, err := admin.DiscoveryV1().EndpointSlices(s.Namespace).Create(ctx, s, metav1.CreateOptions{FieldManager: manager})
		note(s, err)
	}
	for _, s := range w.update {
		_, err := admin.DiscoveryV1().EndpointSlices(s.Namespace).Update(ctx, s, metav1.UpdateOptions{FieldManager: manager})
		note(s, err)
	}
	return errors.Join(errs...)
}
