package join

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"strconv"

	"kelp/internal/contract/config"
	"kelp/internal/contract/mixed"
	"kelp/internal/contract/nodefs"
)

// Place is a node's place in a cluster that is not kelp's, from the host's
// address and MTU as they are now and the user's settings.
func Place(ctx context.Context, c mixed.Cluster, cfg config.Config) (*mixed.Node, error) {
	n := &mixed.Node{Cluster: c, Address: cfg.AdvertiseAddress}
	n.VXLANPort = cmp.Or(cfg.MeshPort, c.VXLANPort)
	var err error
	if n.KubeletPort, err = kubeletPort(cfg.Kubelet); err != nil {
		return nil, err
	}
	server, err := url.Parse(c.Server)
	if err != nil {
		return nil, err
	}
	// Connecting a datagram socket sends nothing.
	route, err := new(net.Dialer).DialContext(ctx, "udp4", net.JoinHostPort(server.Hostname(), cmp.Or(server.Port(), "443")))
	if err != nil {
		return nil, fmt.Errorf("find an IPv4 route to the API server %s: %w", c.Server, err)
	}
	defer route.Close()
	address := func(a net.Addr) netip.Addr { return a.(*net.UDPAddr).AddrPort().Addr().Unmap() }
	n.Address = cmp.Or(n.Address, address(route.LocalAddr()))
	if to := address(route.RemoteAddr()); to == n.Address || to.IsLoopback() {
		return nil, fmt.Errorf("the API server %s is on this host, where a node cannot tell it from itself; join from another host", c.Server)
	}
	if !n.Address.Is4() || n.Address.IsLoopback() {
		return nil, fmt.Errorf("advertiseAddress: the cluster's other nodes cannot reach %s; give an IPv4 address of this host", n.Address)
	}
	mtu, err := linkMTU(n.Address)
	n.MTU = min(mtu, cmp.Or(c.MTU, mtu))
	return n, err
}

// kubeletPort is the same on the host and in the node, since the API server
// calls the port that the kubelet reports.
func kubeletPort(k config.Kubelet) (uint16, error) {
	setting, set := k.Config["port"]
	if !set {
		return nodefs.KubeletPort, nil
	}
	port, err := strconv.ParseUint(fmt.Sprint(setting), 10, 16)
	if err != nil || port == 0 {
		return 0, fmt.Errorf("kubelet.config.port: %v is not from 1 to 65535", setting)
	}
	return uint16(port), nil
}

func linkMTU(address netip.Addr) (int, error) {
	links, err := net.Interfaces()
	if err != nil {
		return 0, err
	}
	for _, link := range links {
		held, _ := link.Addrs()
		for _, a := range held {
			if p, err := netip.ParsePrefix(a.String()); err == nil && p.Addr() == address {
				return link.MTU, nil
			}
		}
	}
	return 0, fmt.Errorf("advertiseAddress: this host has no address %s, and Flannel's nodes must reach each other with no NAT between them", address)
}
