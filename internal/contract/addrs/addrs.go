// Package addrs holds a cluster's address ranges and derives every fixed
// address from them. The ranges are chosen once and stored with the cluster.
package addrs

import "net/netip"

// HostName is the name under which pods reach the host's loopback.
const HostName = "host.kelp.internal"

// Plan is the address plan of one cluster.
type Plan struct {
	IPv4 Family `json:"ipv4"`
	// IPv6 is always set, since the node itself uses it for egress. Pods and
	// Services use it only with DualStack.
	IPv6      Family `json:"ipv6"`
	DualStack bool   `json:"dualStack"`
}

// Families returns the families that pods and Services use, IPv4 first.
func (p Plan) Families() []Family {
	if p.DualStack {
		return []Family{p.IPv4, p.IPv6}
	}
	return []Family{p.IPv4}
}

// MaxNodes is how many nodes the ranges have room for.
func (p Plan) MaxNodes() int {
	room := func(bits int) int { return 1 << min(max(bits, 0), 16) }
	most := room(16)
	for _, f := range p.Families() {
		most = min(most, room(f.SliceBits()-f.Pods.Bits()), room(f.Nodes.Addr().BitLen()-f.Nodes.Bits())-firstNode-1)
	}
	return most
}

// Family is the ranges of one IP version.
type Family struct {
	Pods     netip.Prefix `json:"pods"`
	Services netip.Prefix `json:"services"`
	// Nodes holds each node's virtual address, after a few reserved ones that
	// mean the same on every node.
	Nodes netip.Prefix `json:"nodes"`
}

// Gateway is the node's next hop. It also answers DNS for outside names.
func (f Family) Gateway() netip.Addr { return nth(f.Nodes, 1) }

// Host stands for the host's loopback.
func (f Family) Host() netip.Addr { return nth(f.Nodes, 2) }

// Client is the source that pods see for a client whose own address would
// mislead them: one on the host's loopback or inside the cluster's ranges.
func (f Family) Client() netip.Addr { return nth(f.Nodes, 3) }

// DNS is where each node's own DNS server listens, on port 53. It is the
// endpoint behind DNSService.
func (f Family) DNS() netip.Addr { return nth(f.Nodes, 4) }

// MeshHop is the node's next hop towards the other nodes.
func (f Family) MeshHop() netip.Addr { return nth(f.Nodes, 5) }

// OtherUser is the source that the API server sees for the host's other users.
func (f Family) OtherUser() netip.Addr { return nth(f.Nodes, 6) }

const firstNode = 10

// Node is the InternalIP of the node with this index, counted from 0.
func (f Family) Node(index int) netip.Addr { return nth(f.Nodes, firstNode+index) }

// APIService is the cluster IP of the kubernetes Service.
func (f Family) APIService() netip.Addr { return nth(f.Services, 1) }

// DNSService is the cluster IP of the kube-dns Service.
func (f Family) DNSService() netip.Addr { return nth(f.Services, 10) }

// SliceBits is the prefix length of one node's part of the pod range.
func (f Family) SliceBits() int {
	if f.Pods.Addr().Is4() {
		return 24
	}
	return 64
}

// PodSlice is the part of the pod range that the node with this index owns.
func (f Family) PodSlice(index int) netip.Prefix {
	return netip.PrefixFrom(add(f.Pods.Addr(), index, f.SliceBits()/8), f.SliceBits())
}

// Contains reports whether a lies in one of the family's ranges.
func (f Family) Contains(a netip.Addr) bool {
	return f.Pods.Contains(a) || f.Services.Contains(a) || f.Nodes.Contains(a)
}

func nth(p netip.Prefix, n int) netip.Addr {
	return add(p.Addr(), n, p.Addr().BitLen()/8)
}

// add adds n to the number formed by the first size bytes of a.
func add(a netip.Addr, n, size int) netip.Addr {
	b := a.AsSlice()
	for i := size - 1; i >= 0 && n > 0; i-- {
		n += int(b[i])
		b[i] = byte(n)
		n >>= 8
	}
	sum, _ := netip.AddrFromSlice(b)
	return sum
}
