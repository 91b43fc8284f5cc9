package agent

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/ports"
	"kelp/internal/host/net/inbound"
	"kelp/internal/host/net/packet"
	"kelp/internal/host/net/poll"
	"kelp/internal/host/net/relay"
	"kelp/internal/sys/netns"
)

// serveMixed opens the two ports at which a cluster that is not kelp's
// expects a node: the kubelet's, and VXLAN's.
func (a *agent) serveMixed(ctx context.Context, server *inbound.Server, gateway *netns.Thread) error {
	f, node := a.Mixed, a.Spec.Addresses.IPv4.Node(a.Spec.Index)
	vxlan := netip.AddrPortFrom(f.Address, f.VXLANPort)
	if err := a.relayVXLAN(ctx, gateway, vxlan, netip.AddrPortFrom(node, f.VXLANPort)); errors.Is(err, unix.EADDRINUSE) {
		return fmt.Errorf("listen for VXLAN on %s: another program has that UDP port; an address can have only one Flannel node, so stop the other, or give another address with --advertise-address", vxlan)
	} else if err != nil {
		return fmt.Errorf("listen for VXLAN on %s: %w", vxlan, err)
	}
	kubelet := netip.AddrPortFrom(f.Address, f.KubeletPort)
	route := inbound.Route{Targets: []netip.AddrPort{netip.AddrPortFrom(node, f.KubeletPort)}}
	if err := server.Listen(ctx, ports.TCP, kubelet, route); err != nil {
		return fmt.Errorf("listen for the kubelet on %s: %w; kubelet.config.port sets another port", kubelet, err)
	}
	return nil
}

// relayVXLAN passes datagrams one way, and keeps nothing about their senders.
// Each connection between pods has a source port of its own, and none is answered there.
func (a *agent) relayVXLAN(ctx context.Context, gateway *netns.Thread, from, to netip.AddrPort) error {
	loop, err := poll.New()
	if err != nil {
		return err
	}
	var node relay.Outlet
	if err := gateway.Do(func() (err error) {
		node.FD, err = relay.UDP().Dial(netip.AddrPort{}, to)
		return err
	}); err != nil {
		return err
	}
	host, err := relay.UDP().Listen(from)
	if err != nil {
		return err
	}
	batch := relay.NewBatch(loop)
	err = loop.Add(host, unix.EPOLLIN, poll.Func(func(uint32) {
		n, _ := batch.Read(host)
		for i := range n {
			packet.FinishVXLAN(batch.Data(i))
		}
		// The node refuses them until it has its device.
		_ = batch.Write(&node, 0, n)
	}))
	if err == nil {
		a.run(ctx, loop, false)
	}
	return err
}
