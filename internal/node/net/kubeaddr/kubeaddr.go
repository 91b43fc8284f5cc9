// Package kubeaddr reads the addresses and ports of Kubernetes objects as the
// API server means them, for the node's network controllers.
package kubeaddr

import (
	"net/netip"

	corev1 "k8s.io/api/core/v1"
	netutils "k8s.io/utils/net"
)

// ParseIP reads the old spellings too: leading zeros, and IPv4 written as IPv6.
// It gives the zero address for the rest.
func ParseIP(text string) netip.Addr {
	ip, _ := netip.AddrFromSlice(netutils.ParseIPSloppy(text))
	return ip.Unmap()
}

// ParseCIDR is ParseIP for a range, which may also have host bits.
func ParseCIDR(text string) netip.Prefix {
	_, cidr, err := netutils.ParseCIDRSloppy(text)
	if err != nil {
		return netip.Prefix{}
	}
	p, _ := netip.ParsePrefix(cidr.String())
	return p
}

// Finished reports whether a pod has ended for good, and so holds no address or port.
func Finished(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// Ports lists a pod's ports in a new slice. It counts sidecars, but not the init
// containers that end.
func Ports(pod *corev1.Pod) []corev1.ContainerPort {
	var ports []corev1.ContainerPort
	for i := range pod.Spec.Containers {
		ports = append(ports, pod.Spec.Containers[i].Ports...)
	}
	for i := range pod.Spec.InitContainers {
		if c := &pod.Spec.InitContainers[i]; c.RestartPolicy != nil && *c.RestartPolicy == corev1.ContainerRestartPolicyAlways {
			ports = append(ports, c.Ports...)
		}
	}
	return ports
}
