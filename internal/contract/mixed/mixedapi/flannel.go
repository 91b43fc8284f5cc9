package mixedapi

import (
	"encoding/json"
	"fmt"
	"net"
	"net/netip"

	corev1 "k8s.io/api/core/v1"
)

// FlannelPort is VXLAN's UDP port unless Flannel's settings give another.
const FlannelPort = 8472

// The annotations by which flanneld's nodes find each other.
const (
	managedAnnotation = "flannel.alpha.coreos.com/kube-subnet-manager"
	backendAnnotation = "flannel.alpha.coreos.com/backend-type"
	dataAnnotation    = "flannel.alpha.coreos.com/backend-data"
	addressAnnotation = "flannel.alpha.coreos.com/public-ip"
)

// Peer is one node's end of the VXLAN network.
type Peer struct {
	// Slice is its part of the pod range, whose first address is its own.
	Slice netip.Prefix
	// Host is where it receives VXLAN.
	Host netip.Addr
	MAC  [6]byte
	VNI  int
}

type backendData struct {
	VNI     int
	VtepMAC string
}

// ReadPeer fails for a node that is not on the network.
func ReadPeer(node *corev1.Node) (Peer, error) {
	a := node.Annotations
	if a[managedAnnotation] != "true" {
		return Peer{}, fmt.Errorf("the node %s lacks the annotation %s", node.Name, managedAnnotation)
	}
	if a[backendAnnotation] != "vxlan" {
		return Peer{}, fmt.Errorf("the node %s has Flannel's backend %.40q", node.Name, a[backendAnnotation])
	}
	// Flannel's first versions left out the VNI.
	data := backendData{VNI: 1}
	err := json.Unmarshal([]byte(a[dataAnnotation]), &data)
	mac, _ := net.ParseMAC(data.VtepMAC)
	// The kernel takes an entry for no address, or for a group's, as one to flood to.
	if err != nil || len(mac) != 6 || mac[0]&1 != 0 || [6]byte(mac) == [6]byte{} || data.VNI < 0 || data.VNI >= 1<<24 {
		return Peer{}, fmt.Errorf("the node %s has a damaged annotation %s", node.Name, dataAnnotation)
	}
	p := Peer{Slice: SliceOf(node), MAC: [6]byte(mac), VNI: data.VNI}
	if p.Host, _ = netip.ParseAddr(a[addressAnnotation]); !p.Host.Is4() || !p.Host.IsGlobalUnicast() {
		return Peer{}, fmt.Errorf("the node %s has no usable IPv4 address in the annotation %s", node.Name, addressAnnotation)
	}
	if !p.Slice.IsValid() {
		return Peer{}, fmt.Errorf("the node %s has no IPv4 podCIDR", node.Name)
	}
	return p, nil
}

// SliceOf is the node's IPv4 podCIDR, if it has one.
func SliceOf(node *corev1.Node) netip.Prefix {
	for _, text := range node.Spec.PodCIDRs {
		if p, err := netip.ParsePrefix(text); err == nil && p.Addr().Is4() {
			return p.Masked()
		}
	}
	return netip.Prefix{}
}

// Annotations is the reverse of ReadPeer.
func (p Peer) Annotations() map[string]string {
	data, _ := json.Marshal(backendData{p.VNI, net.HardwareAddr(p.MAC[:]).String()}) // Numbers and text always encode.
	return map[string]string{managedAnnotation: "true", backendAnnotation: "vxlan", dataAnnotation: string(data), addressAnnotation: p.Host.String()}
}
