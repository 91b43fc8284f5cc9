package balancer

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typednetworkingv1 "k8s.io/client-go/kubernetes/typed/networking/v1"

	"kelp/internal/contract/addrs"
	"kelp/internal/node/net/kubeaddr"
)

// pool is one round's view of the LoadBalancers' addresses. Each is reserved by an
// IPAddress object, as a cluster IP is, so the API server gives it to no other
// Service. Upstream leaves alone those objects that it does not manage.
type pool struct {
	addresses addrs.Plan
	api       typednetworkingv1.IPAddressInterface
	// unused has each Service's addresses, until reserve hands them out.
	unused map[networkingv1.ParentReference][]netip.Addr
	// taken has the names of all IPAddresses. It is nil until one is to be made.
	taken map[string]bool
	// next is past every rank in use, so that ranks give the LoadBalancers' order.
	next int
}

func readPool(ctx context.Context, addresses addrs.Plan, api typednetworkingv1.IPAddressInterface) (*pool, error) {
	list, err := api.List(ctx, metav1.ListOptions{LabelSelector: networkingv1.LabelManagedBy + "=" + component})
	if err != nil {
		return nil, err
	}
	p := &pool{addresses: addresses, api: api, unused: map[networkingv1.ParentReference][]netip.Addr{}}
	for _, object := range list.Items {
		a := kubeaddr.ParseIP(object.Name)
		if rank, ok := addresses.BalancerRank(a); ok && object.Spec.ParentRef != nil {
			p.unused[*object.Spec.ParentRef] = append(p.unused[*object.Spec.ParentRef], a)
			p.next = max(p.next, rank+1)
		}
	}
	return p, nil
}

func parent(s *corev1.Service) networkingv1.ParentReference {
	return networkingv1.ParentReference{Resource: "services", Namespace: s.Namespace, Name: s.Name}
}

// reserve returns the Service's address in each of the families.
func (p *pool) reserve(ctx context.Context, s *corev1.Service, families []addrs.Family) ([]netip.Addr, error) {
	held := p.unused[parent(s)]
	// If this fails, the Service keeps all that it has.
	delete(p.unused, parent(s))
	// With its rank, a Service gets back an address whose IPAddress was deleted.
	rank := kubeaddr.Rank(p.addresses, s)
	if rank == kubeaddr.NoRank {
		rank = p.next
	}
	var own []netip.Addr
	for _, f := range families {
		if i := slices.IndexFunc(held, f.Services.Contains); i >= 0 {
			own, held = append(own, held[i]), slices.Delete(held, i, i+1)
			continue
		}
		a, err := p.create(ctx, parent(s), f, rank)
		if err != nil {
			return nil, err
		}
		own = append(own, a)
	}
	p.unused[parent(s)] = held
	return own, nil
}

// create reserves the first free address from a rank on.
func (p *pool) create(ctx context.Context, owner networkingv1.ParentReference, f addrs.Family, from int) (netip.Addr, error) {
	if p.taken == nil {
		list, err := p.api.List(ctx, metav1.ListOptions{})
		if err != nil {
			return netip.Addr{}, err
		}
		p.taken = map[string]bool{}
		for _, object := range list.Items {
			p.taken[object.Name] = true
		}
	}
	for step := range f.Balancers() {
		rank := (from + step) % f.Balancers()
		a := f.Balancer(rank)
		if p.taken[a.String()] {
			continue
		}
		p.taken[a.String()] = true
		_, err := p.api.Create(ctx, &networkingv1.IPAddress{
			ObjectMeta: metav1.ObjectMeta{Name: a.String(), Labels: map[string]string{networkingv1.LabelManagedBy: component}},
			Spec:       networkingv1.IPAddressSpec{ParentRef: &owner},
		}, metav1.CreateOptions{FieldManager: component})
		if !apierrors.IsAlreadyExists(err) {
			p.next = max(p.next, rank+1)
			return a, err
		}
	}
	return netip.Addr{}, fmt.Errorf("the Service range %s has no free address; delete a Service, or create the cluster with a larger serviceCIDR", f.Services)
}

// freeUnused frees the addresses that reserve has not handed out.
func (p *pool) freeUnused(ctx context.Context) error {
	var errs []error
	for _, held := range p.unused {
		for _, a := range held {
			if err := p.api.Delete(ctx, a.String(), metav1.DeleteOptions{}); !apierrors.IsNotFound(err) {
				errs = append(errs, err)
			}
		}
	}
	return errors.Join(errs...)
}
