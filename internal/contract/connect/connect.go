// Package connect is how the host puts a program on the pods' network. The host makes a
// veth pair with one end in the node, and then asks the node to treat that end as a pod's.
// The link is all that ties the two: when it is gone, the node undoes the rest.
package connect

import (
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"kelp/internal/contract/nodefs"
	"kelp/internal/sys/wire"
)

// Request says what the program behind a link is to the cluster.
type Request struct {
	Link      string            `json:"link"`
	Namespace string            `json:"namespace"`
	Labels    map[string]string `json:"labels,omitempty"`
	// Serve names the Service whose endpoint the program becomes, if any.
	Serve string `json:"serve,omitempty"`
}

// Reply is the program's place in the network, or the reason why it has none.
type Reply struct {
	Failure string `json:"failure,omitempty"`
	// Addrs has one entry for each IP version.
	Addrs []Addr     `json:"addrs,omitempty"`
	DNS   netip.Addr `json:"dns,omitzero"`
	// Ports are those at which the Service's clients will call.
	Ports []Port `json:"ports,omitempty"`
}

// Addr is an address of the program, and its next hop.
type Addr struct {
	Own     netip.Addr `json:"own"`
	Gateway netip.Addr `json:"gateway"`
}

// Port is a port at which the program serves.
type Port struct {
	Number uint16 `json:"number"`
	// Protocol is spelled as in a Service.
	Protocol string `json:"protocol"`
}

func (p Port) String() string { return fmt.Sprintf("%d/%s", p.Number, p.Protocol) }

// Protocols has the number of each protocol that a Service can have.
var Protocols = map[string]byte{"TCP": 6, "UDP": 17, "SCTP": 132}

// MaxPorts is the most ports that a served Service can have, as many as one EndpointSlice holds.
const MaxPorts = 100

// Call is the protocol of the node's socket nodefs.ConnectSocketName.
var Call = wire.Call[Request, Reply]{
	Request: wire.Format[Request]{MaxBytes: 64 << 10},
	Reply:   wire.Format[Reply]{MaxBytes: 64 << 10, MaxValues: 1024},
}

// Check refuses a reply that the host must not act on.
func (r Reply) Check(to Request) error {
	ordinary := func(a netip.Addr) bool { return a.IsGlobalUnicast() && a.Zone() == "" && !a.Is4In6() }
	switch {
	case len(r.Addrs) == 0 || len(r.Addrs) > 2 || !ordinary(r.DNS) ||
		slices.ContainsFunc(r.Addrs, func(a Addr) bool { return !ordinary(a.Own) || !ordinary(a.Gateway) }):
		return errors.New("the node gave the program no usable address")
	case len(r.Ports) > 0 && to.Serve == "" || len(r.Ports) > MaxPorts ||
		slices.ContainsFunc(r.Ports, func(p Port) bool { return Protocols[p.Protocol] == 0 }):
		return errors.New("the node asked for ports that the program does not serve")
	}
	return nil
}

// linkPrefix has a letter that follows in no pod's link, whose name is hexadecimal.
const linkPrefix = nodefs.PodLinkPrefix + "h"

// NewLink returns a name for the node's end of a program's link.
func NewLink() string { return linkPrefix + strings.ToLower(rand.Text()[:10]) }

// IsLink reports whether a name is one of NewLink's.
func IsLink(name string) bool { return strings.HasPrefix(name, linkPrefix) }

// MACs returns the hardware addresses of a link's two ends.
func MACs(link string) (program, node net.HardwareAddr) {
	sum := sha256.Sum256([]byte(link))
	return append(net.HardwareAddr{0x6a, 2}, sum[:4]...), append(net.HardwareAddr{0x6a, 3}, sum[:4]...)
}
