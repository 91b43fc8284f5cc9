package policy

import (
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"kelp/internal/contract/member"
	"kelp/internal/contract/plan"
	"kelp/internal/node/net/cni"
	"kelp/internal/node/net/kubeaddr"
)

// cluster is all that the rules depend on.
type cluster struct {
	policies []*networkingv1.NetworkPolicy
	// namespaces holds each namespace's labels.
	namespaces map[string]labels.Set
	endpoints  []endpoint
}

// endpoint is a pod as policies see it.
type endpoint struct {
	namespace string
	labels    labels.Set
	addrs     []netip.Addr
	ports     []corev1.ContainerPort
	// link is set for a pod of this node.
	link string
	// unknown marks a pod of this node that the API does not have, such as one
	// that was deleted by force and is still stopping. Its labels are lost, so
	// it gets nothing that a policy could have denied it.
	unknown bool
	// dns marks the node's DNS server.
	dns bool
}

// endpoints lists the pods that have addresses of their own, and the DNS
// server. For this node it believes the plugin, since a pod's status learns of
// an address only after the containers have started, and keeps it after
// another pod has it.
func endpoints(n *plan.Node, pods []*corev1.Pod, attached []cni.Attachment) []endpoint {
	all := []endpoint{dnsEndpoint(n)}
	local := map[types.NamespacedName]*corev1.Pod{}
	for _, pod := range pods {
		if pod.Spec.NodeName == n.Name {
			local[types.NamespacedName{Namespace: pod.Namespace, Name: pod.Name}] = pod
		} else if !pod.Spec.HostNetwork && !kubeaddr.Finished(pod) {
			all = append(all, endpoint{namespace: pod.Namespace, labels: pod.Labels, addrs: statusAddrs(pod), ports: namedPorts(pod)})
		}
	}
	for _, a := range attached {
		if a.Program != nil {
			all = append(all, programEndpoint(a, a.Link))
			continue
		}
		e := endpoint{namespace: a.Namespace, addrs: a.Addrs, link: a.Link, unknown: true}
		if pod := local[types.NamespacedName{Namespace: a.Namespace, Name: a.Name}]; pod != nil && a.Is(string(pod.UID), pod.Annotations) {
			e.labels, e.ports, e.unknown = pod.Labels, namedPorts(pod), false
		}
		all = append(all, e)
	}
	return all
}

// programEndpoint is a program of kelp connect. link is empty for one of another node.
func programEndpoint(a cni.Attachment, link string) endpoint {
	e := endpoint{namespace: a.Namespace, labels: a.Program.Labels, addrs: a.Addrs, link: link}
	for _, p := range a.Program.Ports {
		if p.TargetName != "" {
			e.ports = append(e.ports, corev1.ContainerPort{Name: p.TargetName, Protocol: corev1.Protocol(p.Protocol), ContainerPort: int32(p.Number)})
		}
	}
	return e
}

// remotePrograms are the programs of kelp connect on the other nodes. A worker can
// have none, so it cannot claim a place in a namespace.
func remotePrograms(n *plan.Node, nodes []*corev1.Node) (all []endpoint) {
	for _, node := range nodes {
		if m, ok := member.FromNode(node.Name, node.Annotations); ok && m.ControlPlane() && node.Name != n.Name {
			for _, a := range cni.AnnouncedPrograms(node.Annotations) {
				all = append(all, programEndpoint(a, ""))
			}
		}
	}
	return all
}

// dnsEndpoint is the pod that policies written for other clusters expect.
func dnsEndpoint(n *plan.Node) endpoint {
	e := endpoint{
		dns:       true,
		namespace: metav1.NamespaceSystem,
		labels:    labels.Set{"k8s-app": "kube-dns"},
		ports: []corev1.ContainerPort{
			{Name: "dns", Protocol: corev1.ProtocolUDP, ContainerPort: dnsPort},
			{Name: "dns-tcp", Protocol: corev1.ProtocolTCP, ContainerPort: dnsPort},
		},
	}
	for _, f := range n.Addresses.Families() {
		e.addrs = append(e.addrs, f.DNS())
	}
	return e
}

const dnsPort = 53

func statusAddrs(pod *corev1.Pod) []netip.Addr {
	var addrs []netip.Addr
	for _, ip := range pod.Status.PodIPs {
		if a := kubeaddr.ParseIP(ip.IP); a.IsValid() {
			addrs = append(addrs, a)
		}
	}
	return addrs
}

func namedPorts(pod *corev1.Pod) []corev1.ContainerPort {
	return slices.DeleteFunc(kubeaddr.Ports(pod), func(p corev1.ContainerPort) bool { return p.Name == "" })
}
