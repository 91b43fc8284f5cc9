package uplink

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/config"
	"kelp/internal/host/net/agent"
	"kelp/internal/host/net/outbound"
	"kelp/internal/host/net/transit"
	"kelp/internal/sys/netns"
)

// FallbackError is Probe's report of a host that works, but with another driver.
type FallbackError struct{ Driver config.Driver }

func (e *FallbackError) Error() string { return fallbackNote(e.Driver) }

// Probe builds a gateway and a node, and throws them away. The caller must be
// root of a user namespace.
func Probe(context.Context) error {
	family := func(pods, services, nodes string) addrs.Family {
		return addrs.Family{Pods: netip.MustParsePrefix(pods), Services: netip.MustParsePrefix(services), Nodes: netip.MustParsePrefix(nodes)}
	}
	spec := transit.Spec{Addresses: addrs.Plan{
		IPv4: family("10.1.0.0/16", "10.2.0.0/16", "10.3.0.0/24"),
		IPv6: family("fd01::/56", "fd02::/112", "fd03::/64"),
	}}
	node, err := netns.New()
	if err != nil {
		return err
	}
	defer node.Close()
	if spec.IPv6, err = transit.HasIPv6(node.Namespace()); err != nil {
		return err
	}
	g, err := transit.New(spec, node.Namespace())
	if err != nil {
		return err
	}
	defer g.Close()
	// Both spend most of their time waiting for the kernel.
	captured := make(chan error, 1)
	go func() { captured <- g.Do(outbound.TryCapture) }()
	featuresErr := node.Do(transit.TryNodeFeatures)
	if err := cmp.Or(<-captured, featuresErr); err != nil {
		return err
	}
	if err := g.Intercept(); !errors.Is(err, transit.ErrNoTProxy) {
		return err
	}
	driver, err := fallback()
	if err != nil {
		return err
	}
	if err := (&Link{driver: driver, gateway: g}).attachTap(spec); err != nil {
		return err
	}
	return &FallbackError{driver}
}

// HostNotes say what the host's settings cost a cluster's network. The caller
// must be in the host's network namespace.
func HostNotes() []string {
	var notes []string
	if !outbound.HostAllowsPing() {
		notes = append(notes, fmt.Sprintf("pods cannot ping outside the cluster; ask for group %d in net.ipv4.ping_group_range", os.Getegid()))
	}
	var files unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &files) == nil {
		if limits, err := agent.LimitsFor(files.Max); err != nil {
			notes = append(notes, err.Error())
		} else if limits.Flows < 8192 {
			notes = append(notes, fmt.Sprintf("the limit of %d open files allows %d connections to and from the cluster; ask for a higher hard limit", files.Max, limits.Flows))
		}
	}
	return notes
}
