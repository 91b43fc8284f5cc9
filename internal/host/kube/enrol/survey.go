package enrol

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/yaml"
	"k8s.io/client-go/kubernetes"

	"kelp/internal/contract/config"
	"kelp/internal/contract/mixed"
	"kelp/internal/contract/mixed/mixedapi"
	"kelp/internal/contract/nodefs"
)

// findings are what a cluster shows a node of its network.
type findings struct {
	nodes []corev1.Node
	// services are the ranges of the default ServiceCIDR.
	services []string
	// dnsService is the address of kube-dns.
	dnsService string

	// These are ConfigMaps, each empty if it is absent or closed to the node.
	flannel flannelConfig
	kubeadm struct {
		Networking struct{ PodSubnet string }
	}
	kubelet struct {
		ClusterDNS    []string
		ClusterDomain string
	}
}

// flannelConfig is Flannel's net-conf.json.
type flannelConfig struct {
	Network    string
	EnableIPv6 bool
	Backend    struct {
		Port          uint16
		MTU           int
		DirectRouting bool
	}
}

func survey(ctx context.Context, api kubernetes.Interface) (*findings, error) {
	f := &findings{}
	nodes, err := api.CoreV1().Nodes().List(ctx, metav1.ListOptions{ResourceVersion: "0"})
	if err != nil {
		return nil, fmt.Errorf("list the cluster's nodes: %w", err)
	}
	f.nodes = nodes.Items
	ranges, err := api.NetworkingV1().ServiceCIDRs().List(ctx, metav1.ListOptions{FieldSelector: "metadata.name=kubernetes"})
	if err != nil {
		return nil, fmt.Errorf("read the cluster's Service range: %w", err)
	}
	for _, r := range ranges.Items {
		f.services = r.Spec.CIDRs
	}
	servers, err := api.CoreV1().Services(metav1.NamespaceSystem).List(ctx, metav1.ListOptions{LabelSelector: "k8s-app=kube-dns"})
	if err != nil {
		return nil, fmt.Errorf("look for the cluster's DNS Service: %w", err)
	}
	for _, s := range servers.Items {
		if s.Spec.ClusterIP != corev1.ClusterIPNone && (f.dnsService == "" || s.Name == "kube-dns") {
			f.dnsService = s.Spec.ClusterIP
		}
	}
	read := func(namespace, name, key string, into any) error {
		m, err := api.CoreV1().ConfigMaps(namespace).Get(ctx, name, metav1.GetOptions{})
		if err == nil {
			err = yaml.Unmarshal([]byte(m.Data[key]), into)
		}
		if err != nil && !apierrors.IsNotFound(err) && !apierrors.IsForbidden(err) {
			return fmt.Errorf("read the ConfigMap %s/%s: %w", namespace, name, err)
		}
		return nil
	}
	return f, errors.Join(
		read(metav1.NamespaceSystem, "kube-flannel-cfg", "net-conf.json", &f.flannel),
		read("kube-flannel", "kube-flannel-cfg", "net-conf.json", &f.flannel),
		read(metav1.NamespaceSystem, "kubeadm-config", "ClusterConfiguration", &f.kubeadm),
		read(metav1.NamespaceSystem, "kubelet-config", "kubelet", &f.kubelet),
	)
}

// settle fills in c's network from the findings and the user's settings, which win.
func (f *findings) settle(c *mixed.Cluster, cfg config.Config, note func(string)) error {
	c.Pods = cmp.Or(cfg.Network.PodCIDR, firstIPv4(f.flannel.Network), firstIPv4(strings.Split(f.kubeadm.Networking.PodSubnet, ",")...))
	c.Services = cmp.Or(cfg.Network.ServiceCIDR, firstIPv4(f.services...))
	c.VXLANPort, c.MTU = cmp.Or(f.flannel.Backend.Port, mixedapi.FlannelPort), f.flannel.Backend.MTU
	c.DNS, c.Domain = f.kubelet.ClusterDNS, cmp.Or(f.kubelet.ClusterDomain, nodefs.ClusterDomain)
	if len(c.DNS) == 0 && f.dnsService != "" {
		c.DNS = []string{f.dnsService}
	}
	peers, err := f.peers()
	switch {
	case err != nil:
		return err
	case f.flannel.Backend.DirectRouting:
		return errors.New("the cluster's Flannel has DirectRouting, by which nodes on one network send each other's pods bare packets, and only root can receive those; it must be off")
	case f.flannel.EnableIPv6 || slices.ContainsFunc(f.services, func(r string) bool { return !firstIPv4(r).IsValid() }):
		return errors.New("the cluster has IPv6 pods or Services, and kelp joins Flannel over IPv4 alone")
	case !c.Pods.IsValid():
		return fmt.Errorf("the node may read neither Flannel's settings nor kubeadm's, so it cannot find the pod range, of which %s is a part; give Flannel's Network as network.podCIDR in a --config file", peers[0].Slice)
	case !c.Services.IsValid():
		return errors.New("the cluster has no ServiceCIDR called kubernetes; give its Service range as network.serviceCIDR in a --config file")
	case len(c.DNS) == 0 && cfg.Kubelet.Config["clusterDNS"] == nil:
		return errors.New("kube-system has no Service with the label k8s-app=kube-dns; give the cluster's DNS servers as kubelet.config.clusterDNS in a --config file")
	}
	if i := slices.IndexFunc(peers, func(p mixedapi.Peer) bool { return !c.Pods.Contains(p.Slice.Addr()) }); i >= 0 {
		return fmt.Errorf("the pod range %s does not hold %s, which a node has; give Flannel's Network as network.podCIDR in a --config file", c.Pods, peers[i].Slice)
	}
	c.VNI = peers[0].VNI
	if f.flannel.Network == "" {
		note(fmt.Sprintf("the node may not read Flannel's settings, and takes it that VXLAN uses UDP port %d (meshPort sets another) without DirectRouting", cmp.Or(cfg.MeshPort, c.VXLANPort)))
	}
	return nil
}

// peers returns at least one.
func (f *findings) peers() ([]mixedapi.Peer, error) {
	var peers []mixedapi.Peer
	cause := errors.New("it has no nodes")
	for i := range f.nodes {
		if p, err := mixedapi.ReadPeer(&f.nodes[i]); err == nil {
			peers = append(peers, p)
		} else {
			cause = err
		}
	}
	if len(peers) == 0 {
		return nil, fmt.Errorf("kelp joins only a cluster that runs Flannel with VXLAN, and no node of this one does: %w", cause)
	}
	return peers, nil
}

func firstIPv4(ranges ...string) netip.Prefix {
	for _, text := range ranges {
		if p, err := netip.ParsePrefix(strings.TrimSpace(text)); err == nil && p.Addr().Is4() {
			return p.Masked()
		}
	}
	return netip.Prefix{}
}
