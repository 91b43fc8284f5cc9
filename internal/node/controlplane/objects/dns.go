package objects

import (
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"

	"kelp/internal/contract/plan"
	"kelp/internal/node/component/client"
)

// installDNS makes the DNS Service lead to kelp's server, unless the user has given
// it a selector for a server of their own.
func installDNS(ctx context.Context, n *plan.Node, api kubernetes.Interface) error {
	services, endpoints := api.CoreV1().Services(metav1.NamespaceSystem), api.DiscoveryV1().EndpointSlices(metav1.NamespaceSystem)
	service, err := services.Get(ctx, dnsName, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		service = dnsService(n)
		err = ensure(ctx, services, service)
	}
	if err != nil {
		return err
	}
	var errs []error
	for _, slice := range dnsEndpoints(n) {
		if len(service.Spec.Selector) == 0 {
			errs = append(errs, ensure(ctx, endpoints, slice))
		} else if err := endpoints.Delete(ctx, slice.Name, metav1.DeleteOptions{}); !apierrors.IsNotFound(err) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

// FollowDNSService acts at once when the Service gets or loses a selector, until ctx ends.
func FollowDNSService(ctx context.Context, n *plan.Node, api kubernetes.Interface) error {
	factory := informers.NewSharedInformerFactoryWithOptions(api, 0, informers.WithNamespace(metav1.NamespaceSystem),
		informers.WithTweakListOptions(func(o *metav1.ListOptions) { o.FieldSelector = "metadata.name=" + dnsName }))
	return client.Reconcile(ctx, factory.Core().V1().Services().Informer(), "set the DNS Service's endpoints", func(*corev1.Service) error {
		return installDNS(ctx, n, api)
	})
}

// dropProxyLink takes a label off a DNS Service that was stored with it. It makes
// kubectl cluster-info print a URL, which the API server cannot lead to a server
// that is in no pod.
func dropProxyLink(ctx context.Context, api kubernetes.Interface) error {
	const label = "kubernetes.io/cluster-service"
	services := api.CoreV1().Services(metav1.NamespaceSystem)
	service, err := services.Get(ctx, dnsName, metav1.GetOptions{})
	if err != nil || service.Labels[label] == "" || len(service.Spec.Selector) > 0 {
		return err
	}
	delete(service.Labels, label)
	_, err = services.Update(ctx, service, metav1.UpdateOptions{FieldManager: ApplyOptions.FieldManager})
	return err
}

const dnsName = "kube-dns"

var dnsPorts = []corev1.ServicePort{
	{Name: "dns", Protocol: corev1.ProtocolUDP, Port: 53, TargetPort: intstr.FromInt32(53)},
	{Name: "dns-tcp", Protocol: corev1.ProtocolTCP, Port: 53, TargetPort: intstr.FromInt32(53)},
}

func dnsService(n *plan.Node) *corev1.Service {
	service := &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: dnsName, Labels: map[string]string{
			"k8s-app": dnsName, "kubernetes.io/name": "CoreDNS",
		}},
		Spec: corev1.ServiceSpec{Ports: dnsPorts},
	}
	for _, family := range n.Addresses.Families() {
		service.Spec.ClusterIPs = append(service.Spec.ClusterIPs, family.DNSService().String())
	}
	service.Spec.ClusterIP = service.Spec.ClusterIPs[0]
	if n.Addresses.DualStack {
		service.Spec.IPFamilyPolicy = new(corev1.IPFamilyPolicyRequireDualStack)
		service.Spec.IPFamilies = []corev1.IPFamily{corev1.IPv4Protocol, corev1.IPv6Protocol}
	}
	return service
}

// dnsEndpoints point the Service at an address that every node has, so that
// each node answers its own pods.
func dnsEndpoints(n *plan.Node) []*discoveryv1.EndpointSlice {
	var slices []*discoveryv1.EndpointSlice
	for _, family := range n.Addresses.Families() {
		name, addressType := dnsName+"-ipv4", discoveryv1.AddressTypeIPv4
		if family.DNS().Is6() {
			name, addressType = dnsName+"-ipv6", discoveryv1.AddressTypeIPv6
		}
		slice := &discoveryv1.EndpointSlice{
			ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{
				discoveryv1.LabelServiceName: dnsName, discoveryv1.LabelManagedBy: ApplyOptions.FieldManager,
			}},
			AddressType: addressType,
			Endpoints:   []discoveryv1.Endpoint{{Addresses: []string{family.DNS().String()}, Conditions: discoveryv1.EndpointConditions{Ready: new(true)}}},
		}
		for _, port := range dnsPorts {
			slice.Ports = append(slice.Ports, discoveryv1.EndpointPort{Name: &port.Name, Protocol: &port.Protocol, Port: &port.Port})
		}
		slices = append(slices, slice)
	}
	return slices
}
