package cluster

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"kelp/internal/contract/config"
	"kelp/internal/contract/member"
	"kelp/internal/host/state"
)

var loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// hostAddress is where other nodes reach this one. It is not valid for a
// cluster that no node can join.
type hostAddress struct {
	netip.Addr
	// follows is set for an address that was found, and not given.
	follows bool
}

// chooseAddress takes the address of the settings, or else finds the one from
// which the host reaches the other members.
func chooseAddress(c state.Cluster, old *state.Record, o UpOptions, cfg config.Config, members []member.Member, p Progress) (hostAddress, error) {
	joined := o.joins(old)
	given := cfg.AdvertiseAddress
	var others []netip.AddrPort
	var last netip.Addr
	var siblings []string
	if len(members) > 0 {
		for _, sibling := range siblingsOf(c, p) {
			siblings = append(siblings, nodeNameOf(sibling))
		}
	}
	for _, m := range members {
		if m.Name == c.NodeName(old) {
			last = m.Endpoint.Addr()
		} else if m.Endpoint.IsValid() && !slices.Contains(siblings, m.Name) {
			others = append(others, m.Endpoint)
		}
	}
	if o.Join != nil {
		others = slices.Concat(o.Join.Token.Servers, others)
	}

	switch {
	case !joined && (!given.IsValid() || given.IsLoopback()) && slices.ContainsFunc(others, func(other netip.AddrPort) bool { return !other.Addr().IsLoopback() }):
		return hostAddress{}, fmt.Errorf("advertiseAddress: other hosts have joined cluster %q, so it needs one; add --advertise-address %s", c.Name, last)
	case given.IsValid() && hostHas(given):
		return hostAddress{Addr: given}, nil
	case given.IsValid() && (o.Settings.AdvertiseAddress.IsValid() || o.Settings.File != nil):
		return hostAddress{}, fmt.Errorf("advertiseAddress: %s is not an address of this host, which has %s", given, hostAddresses())
	case !given.IsValid() && !joined && (cfg.Nodes.Count > 1 || len(others) > 0):
		return hostAddress{Addr: loopback}, nil
	case !given.IsValid() && !joined:
		return hostAddress{}, nil
	}
	if given.IsValid() && !joined {
		// The folder may have come to another host of the same network.
		others = append(others, netip.AddrPortFrom(given, firstAPIPort))
	}
	for _, other := range others {
		if found, ok := sourceTowards(other); ok {
			if given.IsValid() {
				p.Note(fmt.Sprintf("the host no longer has the advertised address %s, so the node uses %s; older tokens name the old one", given, found))
			}
			return hostAddress{found, true}, nil
		}
	}
	if joined && last.IsValid() {
		return hostAddress{last, true}, nil // The network may yet come up.
	} else if given.IsValid() {
		return hostAddress{}, fmt.Errorf("advertiseAddress: the host no longer has %s; give --advertise-address one of %s", given, hostAddresses())
	}
	return hostAddress{}, fmt.Errorf("cannot reach the cluster: the host has no route to %v", others)
}

func hostHas(a netip.Addr) bool {
	conn, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(a, 0)))
	return err == nil && conn.Close() == nil
}

func hostAddresses() string {
	all, _ := net.InterfaceAddrs()
	var usable []string
	for _, a := range all {
		if p, err := netip.ParsePrefix(a.String()); err == nil && p.Addr().IsGlobalUnicast() {
			usable = append(usable, p.Addr().String())
		}
	}
	return strings.Join(append(usable, loopback.String()), ", ")
}

// sourceTowards asks the kernel's routes, and sends nothing.
func sourceTowards(to netip.AddrPort) (netip.Addr, bool) {
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(to))
	if err != nil {
		return netip.Addr{}, false
	}
	defer conn.Close()
	return conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap().WithZone(""), true
}

// tryPorts fails unless the node could listen with this port for its API.
func (a hostAddress) tryPorts(port uint16, cfg config.Config) error {
	err := tryTCP(netip.AddrPortFrom(loopback, port))
	if a.IsValid() && !a.IsLoopback() && hostHas(a.Addr) {
		err = errors.Join(err, tryTCP(netip.AddrPortFrom(a.Addr, port)))
	}
	if a.IsValid() && cfg.MeshPort == 0 {
		err = errors.Join(err, tryUDP(port))
	}
	return err
}

func tryTCP(address netip.AddrPort) error {
	l, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(address))
	if err != nil {
		return err
	}
	return l.Close()
}

func tryUDP(port uint16) error {
	conn, err := net.ListenUDP("udp", &net.UDPAddr{Port: int(port)})
	if err != nil {
		return err
	}
	return conn.Close()
}
