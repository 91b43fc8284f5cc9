package config

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
)

// Network configures the cluster's addresses, and its traffic to and from the
// host. Each list may have up to 128 entries. The address ranges cannot change
// once the cluster exists. On a running cluster, kelp up applies publishAddress,
// publishToAllUsers, portMappings, hostLoopbackPorts, denyEgress and allowEgress
// without a restart, and ends the connections that they no longer allow.
type Network struct {
	// Ranges are the IPv4 ranges. They cannot change once the cluster exists.
	Ranges
	// DualStack gives pods and Services IPv6 addresses too. It cannot change
	// once the cluster exists.
	DualStack bool `json:"dualStack,omitempty"`
	// IPv6 holds the IPv6 ranges. By default, kelp picks a random unique local /48,
	// and takes from it a /56 for pods and a /112 each for Services and nodes.
	IPv6 Ranges `json:"ipv6,omitzero"`

	// PublishAddress is the host address on which Services and host ports
	// listen. The default is loopback.
	PublishAddress netip.Addr `json:"publishAddress,omitzero"`
	// PublishToAllUsers lets the host's other users reach the ports that are published
	// on loopback. It does not open the API to them.
	PublishToAllUsers bool `json:"publishToAllUsers,omitempty"`
	// PortMappings publish ports of the cluster under other numbers on the host.
	// Without a mapping, a port that the host forbids opens 8000 higher, so 80 opens
	// as 8080. To prevent that, map the port to itself.
	PortMappings []PortMapping `json:"portMappings,omitempty"`

	// HostLoopbackPorts are the host's TCP and UDP ports that pods may reach. A pod
	// reaches the host's loopback by the name host.kelp.internal, and can also use the
	// host's own addresses.
	HostLoopbackPorts []uint16 `json:"hostLoopbackPorts,omitempty"`
	// DenyEgress lists address ranges that the cluster may not reach, in addition to
	// those that kelp blocks by default.
	DenyEgress []netip.Prefix `json:"denyEgress,omitempty"`
	// AllowEgress lists exceptions to the blocked ranges. The longest matching prefix
	// decides.
	AllowEgress []netip.Prefix `json:"allowEgress,omitempty"`

	// DirectSockets gives the host's own TCP sockets to pods with the annotation
	// kelp/direct-sockets: "true". Their traffic has the host's speed, and is not encrypted
	// between hosts. It needs the built-in driver, and opens the TCP port after meshPort.
	DirectSockets bool `json:"directSockets,omitempty"`
	// AllowUnsealedSockets gives out direct sockets even if the kernel cannot seal them. A pod
	// that has one can then connect to whatever you can, including the host's loopback.
	AllowUnsealedSockets bool `json:"allowUnsealedSockets,omitempty"`

	// Driver carries the cluster's outgoing traffic. The default is the built-in
	// driver, or pasta or slirp4netns if the kernel cannot run the built-in one.
	Driver Driver `json:"driver,omitempty" enum:"builtin pasta slirp4netns lxc-user-nic"`
	// Bridge is the host bridge of the lxc-user-nic driver; the default is lxcbr0.
	Bridge string `json:"bridge,omitempty"`
}

// Driver names a way to carry outgoing traffic.
type Driver string

// The drivers, best first.
const (
	DriverBuiltin     Driver = "builtin"
	DriverPasta       Driver = "pasta"
	DriverSlirp4netns Driver = "slirp4netns"
	DriverLXCUserNIC  Driver = "lxc-user-nic"
)

// PortMapping publishes at HostPort what the cluster publishes at Port.
type PortMapping struct {
	// Port is the port that a Service or pod asks for.
	Port uint16 `json:"port"`
	// HostPort is the port that opens on the host instead.
	HostPort uint16 `json:"hostPort"`
	// Protocol limits the mapping to one protocol. By default it applies to both.
	Protocol string `json:"protocol,omitempty" enum:"TCP UDP"`
}

func (m PortMapping) covers(protocol string) bool {
	return m.Protocol == "" || protocol == "" || m.Protocol == protocol
}

// Mapping is the index of the mapping for a port of the cluster, or -1.
func (n *Network) Mapping(protocol string, port uint16) int {
	return slices.IndexFunc(n.PortMappings, func(m PortMapping) bool { return m.Port == port && m.covers(protocol) })
}

// HostPort is the host port that the settings give a port of the cluster.
func (n *Network) HostPort(protocol string, port uint16) uint16 {
	if i := n.Mapping(protocol, port); i >= 0 {
		return n.PortMappings[i].HostPort
	}
	return port
}

// maxNetworkList bounds each list, since entries become sockets and rules.
const maxNetworkList = 128

func (n *Network) validate() error {
	for _, list := range []struct {
		name string
		size int
	}{
		{"portMappings", len(n.PortMappings)}, {"hostLoopbackPorts", len(n.HostLoopbackPorts)},
		{"denyEgress", len(n.DenyEgress)}, {"allowEgress", len(n.AllowEgress)},
	} {
		if list.size > maxNetworkList {
			return tooMany("network."+list.name, list.size, maxNetworkList)
		}
	}
	return errors.Join(n.validateRanges(), n.validatePublishing(), n.validateEgress(), n.validateDriver())
}

func (n *Network) validatePublishing() error {
	var errs []error
	switch a := n.PublishAddress; {
	case a.Is4In6():
		errs = append(errs, fieldErrorf("network.publishAddress", "write %s as %s", a, a.Unmap()))
	case a.IsMulticast(), a.Zone() != "", a.Is6() && a.IsLinkLocalUnicast(), a == netip.AddrFrom4([4]byte{255, 255, 255, 255}):
		errs = append(errs, fieldErrorf("network.publishAddress", "cannot listen on %s; give an address of the host, 0.0.0.0 or ::", a))
	}
	for i, m := range n.PortMappings {
		path := fmt.Sprintf("network.portMappings[%d]", i)
		switch {
		case m.Port == 0:
			errs = append(errs, fieldErrorf(path+".port", "must be from 1 to 65535"))
		case m.HostPort == 0:
			errs = append(errs, fieldErrorf(path+".hostPort", "must be from 1 to 65535"))
		case m.Protocol != "" && m.Protocol != "TCP" && m.Protocol != "UDP":
			errs = append(errs, fieldErrorf(path+".protocol", "%q is neither TCP nor UDP", m.Protocol))
		case slices.ContainsFunc(n.PortMappings[:i], func(o PortMapping) bool { return o.covers(m.Protocol) && o.Port == m.Port }):
			errs = append(errs, fieldErrorf(path+".port", "%d is mapped twice", m.Port))
		case slices.ContainsFunc(n.PortMappings[:i], func(o PortMapping) bool { return o.covers(m.Protocol) && o.HostPort == m.HostPort }):
			errs = append(errs, fieldErrorf(path+".hostPort", "two ports are mapped to %d", m.HostPort))
		}
	}
	return errors.Join(errs...)
}

func (n *Network) validateEgress() error {
	var errs []error
	for i, port := range n.HostLoopbackPorts {
		path := fmt.Sprintf("network.hostLoopbackPorts[%d]", i)
		if port == 0 {
			errs = append(errs, fieldErrorf(path, "must be from 1 to 65535"))
		} else if slices.Contains(n.HostLoopbackPorts[:i], port) {
			errs = append(errs, fieldErrorf(path, "%d is listed twice", port))
		}
	}
	for i, p := range n.DenyEgress {
		errs = append(errs, checkEgressRange(fmt.Sprintf("network.denyEgress[%d]", i), p))
	}
	for i, p := range n.AllowEgress {
		path := fmt.Sprintf("network.allowEgress[%d]", i)
		switch err := checkEgressRange(path, p); {
		case err != nil:
			errs = append(errs, err)
		case p.Addr().IsLoopback():
			errs = append(errs, fieldErrorf(path, "%s is a pod's own loopback; list the host's ports under network.hostLoopbackPorts", p))
		case slices.Contains(n.DenyEgress, p):
			errs = append(errs, fieldErrorf(path, "%s is also under network.denyEgress", p))
		}
	}
	return errors.Join(errs...)
}

func checkEgressRange(path string, p netip.Prefix) error {
	switch {
	case !p.IsValid():
		return fieldErrorf(path, "want a range such as 192.0.2.0/24")
	case p.Addr().Is4In6():
		return fieldErrorf(path, "write %s as an IPv4 range", p)
	case p != p.Masked():
		return fieldErrorf(path, "%s has host bits set; the range is %s", p, p.Masked())
	}
	return nil
}

var isLinkName = pattern(`^[A-Za-z0-9][A-Za-z0-9._-]{0,14}$`)

func (n *Network) validateDriver() error {
	switch {
	case !slices.Contains([]Driver{"", DriverBuiltin, DriverPasta, DriverSlirp4netns, DriverLXCUserNIC}, n.Driver):
		return fieldErrorf("network.driver", "%q is not one of builtin, pasta, slirp4netns and lxc-user-nic", n.Driver)
	case n.AllowUnsealedSockets && !n.DirectSockets:
		return fieldErrorf("network.allowUnsealedSockets", "applies only with network.directSockets")
	case n.DirectSockets && n.Driver != "" && n.Driver != DriverBuiltin:
		return fieldErrorf("network.directSockets", "applies only with network.driver: builtin")
	case n.Bridge != "" && n.Driver != DriverLXCUserNIC:
		return fieldErrorf("network.bridge", "applies only with network.driver: lxc-user-nic")
	case n.Bridge != "" && !isLinkName(n.Bridge):
		return fieldErrorf("network.bridge", "%q is not the name of a network interface", n.Bridge)
	}
	return nil
}
