// Package addon creates the API objects that every kelp cluster has. The
// controllers behind them are in its subfolders and run in the node process.
package addon

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	nodev1 "k8s.io/api/node/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	"k8s.io/klog/v2"

	"kelp/internal/addon/storage"
	"kelp/internal/config"
	"kelp/internal/plan"
)

// UserNamespaceLabel is on every node whose kubelet runs in a user namespace.
const UserNamespaceLabel = "kubernetes.io/running-in-user-namespace"

// ApplyOptions are those of kelp's own server-side applies.
var ApplyOptions = metav1.ApplyOptions{FieldManager: "kelp", Force: true}

// Install creates the objects that are missing. It leaves alone those that
// exist, RBAC aside: the user may have changed them, and a write could be put
// to an admission webhook that cannot run before the node does.
func Install(ctx context.Context, n *plan.Node, api kubernetes.Interface) error {
	gvisor := &nodev1.RuntimeClass{ObjectMeta: metav1.ObjectMeta{Name: config.GVisorHandler}, Handler: config.GVisorHandler}
	errs := []error{
		installRBAC(ctx, n, api),
		ensure(ctx, api.RbacV1().ClusterRoles(), metricsReader()),
		ensure(ctx, api.CoreV1().Services(metav1.NamespaceSystem), dnsService(n)),
		ensure(ctx, api.NodeV1().RuntimeClasses(), gvisor),
		ensureStorageClass(ctx, api),
	}
	for _, slice := range dnsEndpoints(n) {
		errs = append(errs, ensure(ctx, api.DiscoveryV1().EndpointSlices(metav1.NamespaceSystem), slice))
	}
	return errors.Join(errs...)
}

func ensureStorageClass(ctx context.Context, api kubernetes.Interface) error {
	classes, err := api.StorageV1().StorageClasses().List(ctx, metav1.ListOptions{Limit: 1})
	if err != nil || len(classes.Items) > 0 {
		return err // The user may have replaced the class.
	}
	return ensure(ctx, api.StorageV1().StorageClasses(), storageClass())
}

// Keep brings back, within a minute, what the user deletes, until ctx ends.
func Keep(ctx context.Context, n *plan.Node, api kubernetes.Interface) error {
	return wait.PollUntilContextCancel(ctx, time.Minute, false, func(ctx context.Context) (bool, error) {
		if err := Install(ctx, n, api); err != nil {
			klog.ErrorS(err, "Cannot restore a built-in object; will retry")
		}
		return false, nil
	})
}

// objects is the part of a typed client that ensure needs.
type objects[T metav1.Object] interface {
	Get(context.Context, string, metav1.GetOptions) (T, error)
	Create(context.Context, T, metav1.CreateOptions) (T, error)
}

func ensure[T metav1.Object](ctx context.Context, client objects[T], want T) error {
	_, err := client.Get(ctx, want.GetName(), metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		_, err = client.Create(ctx, want, metav1.CreateOptions{FieldManager: ApplyOptions.FieldManager})
	}
	// Another control-plane node may have been quicker.
	if err != nil && !apierrors.IsAlreadyExists(err) {
		return fmt.Errorf("create %s: %w", want.GetName(), err)
	}
	return nil
}

const dnsName = "kube-dns"

var dnsPorts = []corev1.ServicePort{
	{Name: "dns", Protocol: corev1.ProtocolUDP, Port: 53, TargetPort: intstr.FromInt32(53)},
	{Name: "dns-tcp", Protocol: corev1.ProtocolTCP, Port: 53, TargetPort: intstr.FromInt32(53)},
}

func dnsService(n *plan.Node) *corev1.Service {
	service := &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: dnsName, Labels: map[string]string{
			"k8s-app": dnsName, "kubernetes.io/cluster-service": "true", "kubernetes.io/name": "CoreDNS",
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

func storageClass() *storagev1.StorageClass {
	return &storagev1.StorageClass{
		ObjectMeta:        metav1.ObjectMeta{Name: "local", Annotations: map[string]string{"storageclass.kubernetes.io/is-default-class": "true"}},
		Provisioner:       storage.Provisioner,
		ReclaimPolicy:     new(corev1.PersistentVolumeReclaimDelete),
		VolumeBindingMode: new(storagev1.VolumeBindingWaitForFirstConsumer),
	}
}
