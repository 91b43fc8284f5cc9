package connect

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"kelp/internal/node/net/cni"
	"kelp/internal/node/net/divert"
	"kelp/internal/node/net/kubeaddr"
)

// cutDelays are counted from a diversion. A flow that is cut before kube-proxy has
// acted finds the old pods again, and nothing tells when it has.
var cutDelays = []time.Duration{300 * time.Millisecond, time.Second, 5 * time.Second}

// cutDivertedFlows ends the open connections from this node to a Service's own pods, once
// a program serves it. A client that keeps its connection would never call the program.
func cutDivertedFlows(ctx context.Context, factory informers.SharedInformerFactory) error {
	services, endpoints := factory.Core().V1().Services().Lister(), factory.Discovery().V1().EndpointSlices()
	cut := func(name cache.ObjectName) {
		slice, err := endpoints.Lister().EndpointSlices(name.Namespace).Get(name.Name)
		if err != nil || !divert.Is(slice) {
			return
		}
		if service, err := services.Services(name.Namespace).Get(serviceOf(slice).Name); err == nil {
			if err := cutFlows(service, slice.Endpoints); err != nil {
				klog.FromContext(ctx).Error(err, "Cannot end the connections to a served Service's pods", "service", klog.KObj(service))
			}
		}
	}
	_, err := endpoints.Informer().AddEventHandler(cache.ResourceEventHandlerFuncs{UpdateFunc: func(before, after any) {
		if slice := after.(*discoveryv1.EndpointSlice); divert.Is(slice) && !divert.Is(before.(*discoveryv1.EndpointSlice)) {
			for _, delay := range cutDelays {
				time.AfterFunc(delay, func() { cut(cache.MetaObjectToName(slice)) })
			}
		}
	}})
	return err
}

func cutFlows(service *corev1.Service, endpoints []discoveryv1.Endpoint) error {
	var pods []netip.Addr
	for _, e := range endpoints {
		for _, address := range e.Addresses {
			pods = append(pods, kubeaddr.ParseIP(address))
		}
	}
	if len(pods) == 0 {
		return nil
	}
	fronts := slices.Concat(service.Spec.ClusterIPs, service.Spec.ExternalIPs)
	for _, ingress := range service.Status.LoadBalancer.Ingress {
		fronts = append(fronts, ingress.IP)
	}
	// A slice has addresses of one IP version.
	return cni.DeleteFlows(pods[:1], func(f *netlink.ConntrackFlow) bool {
		called, _ := netipx.FromStdIP(f.Forward.DstIP)
		answering, _ := netipx.FromStdIP(f.Reverse.SrcIP)
		return called != answering && slices.Contains(pods, answering) && (slices.Contains(fronts, called.String()) ||
			slices.ContainsFunc(service.Spec.Ports, func(p corev1.ServicePort) bool { return p.NodePort == int32(f.Forward.DstPort) }))
	})
}
