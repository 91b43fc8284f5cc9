package inbound

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/config"
	"kelp/internal/contract/ports"
	"kelp/internal/host/net/access"
)

// problem is why a listener is not open.
type problem struct {
	reason       ports.Reason
	what, remedy string
	// within is set if the node itself has the port, for something else.
	within bool
}

func newProblem(reason ports.Reason, what, remedy string) *problem {
	return &problem{reason: reason, what: what, remedy: remedy}
}

// placement is where and for whom a listener opens.
type placement struct {
	// addresses after the first are skipped on a host that lacks them.
	addresses []netip.AddrPort
	route     Route
	// shifted is set if the addresses have a higher port than the forbidden one that was asked for.
	shifted bool
}

// place decides what the node's request comes to. The node cannot listen more
// widely than the user allowed, or send clients anywhere but to itself. floor is
// the lowest port that the host allows.
func place(l ports.Listener, settings config.Network, policy *access.Policy, floor uint16) (placement, *problem) {
	if err := l.Check(); err != nil {
		return placement{}, &problem{reason: ports.NotPublishable, what: err.Error()}
	}
	for _, target := range l.Targets {
		if !policy.Inside(target.Addr()) {
			return placement{}, &problem{reason: ports.NotPublishable, what: "a target is outside the cluster's ranges"}
		}
	}
	published, asked := settings.PublishAddress, l.HostIP.Unmap()
	loopback4, any4 := access.Loopback(netip.IPv4Unspecified()), netip.IPv4Unspecified()
	var hosts []netip.Addr
	switch {
	case asked.IsValid() && !asked.IsUnspecified() && !policy.Family(asked).Nodes.Contains(asked):
		covered := asked == published || published == netip.IPv6Unspecified() || published == any4 && asked.Is4()
		if !asked.IsLoopback() && (!covered || asked.IsMulticast()) {
			return placement{}, newProblem(ports.AddressUnavailable, fmt.Sprintf("the cluster does not publish on %s", asked),
				fmt.Sprintf("leave hostIP out, or run kelp up --publish-address %s", asked))
		}
		hosts = []netip.Addr{asked}
	case published == netip.IPv6Unspecified():
		hosts = []netip.Addr{any4, published}
	case published.IsValid():
		hosts = []netip.Addr{published}
	case slices.ContainsFunc(l.Targets, func(t netip.AddrPort) bool { return t.Addr().Is6() }):
		hosts = []netip.Addr{loopback4, netip.IPv6Loopback()}
	default:
		hosts = []netip.Addr{loopback4}
	}
	p := placement{route: Route{Targets: l.Targets, SourceRanges: l.SourceRanges, OwnerOnly: hosts[0].IsLoopback() && !settings.PublishToAllUsers}}
	port := settings.HostPort(string(l.Protocol), l.Port)
	if port < floor && port <= math.MaxUint16-ports.Shift && !l.Exact && settings.Mapping(string(l.Protocol), l.Port) < 0 {
		port, p.shifted = port+ports.Shift, true
	}
	for _, host := range hosts {
		p.addresses = append(p.addresses, netip.AddrPortFrom(host, port))
	}
	return p, nil
}

// explain turns a failure to listen at address, for the cluster's port, into
// advice. holder is what has that port on this node, and elsewhere what has it on
// another of the user's, if anything does.
func explain(err error, port uint16, address netip.AddrPort, holder, elsewhere string) *problem {
	other := port + 1
	if port < 1024 {
		other = port + ports.Shift
	}
	if other == address.Port() || other == 0 {
		other += 1024
	}
	mapping := fmt.Sprintf("map it to another with network.portMappings: [{port: %d, hostPort: %d}]", port, other)
	switch {
	case errors.Is(err, unix.EADDRINUSE) && holder != "":
		return takenWithin(address, holder)
	case errors.Is(err, unix.EADDRINUSE) && elsewhere != "":
		return newProblem(ports.PortTaken, fmt.Sprintf("%s is taken by %s", address, elsewhere), "only one node of a host can open a port there; if both must, give one of them another port")
	case errors.Is(err, unix.EADDRINUSE):
		return newProblem(ports.PortTaken, fmt.Sprintf("%s is taken by another program on the host", address), "stop that program, use another port, or "+mapping)
	case errors.Is(err, unix.EACCES) && address.Port() < firstUnprivilegedPort():
		return newProblem(ports.PortPrivileged, forbidden(firstUnprivilegedPort()),
			fmt.Sprintf("%s, or ask for net.ipv4.ip_unprivileged_port_start=%d", mapping, address.Port()))
	case lacksAddress(err):
		return newProblem(ports.AddressUnavailable, fmt.Sprintf("the host has no address %s", address.Addr()),
			"publish on one that it has, or on all with --publish-address 0.0.0.0")
	case errors.Is(err, errNoOwners):
		return newProblem(ports.NotPublishable, err.Error(), loadOwners+", or set network.publishToAllUsers")
	}
	return &problem{reason: ports.NotPublishable, what: fmt.Sprintf("listen on %s: %v", address, err)}
}

func takenWithin(address netip.AddrPort, holder string) *problem {
	p := newProblem(ports.PortTaken, fmt.Sprintf("%s is taken by %s", address, holder), "give one of them another port")
	p.within = true
	return p
}

func forbidden(floor uint16) string {
	return fmt.Sprintf("the host allows this user ports from %d up", floor)
}

func lacksAddress(err error) bool {
	return errors.Is(err, unix.EADDRNOTAVAIL) || errors.Is(err, unix.EAFNOSUPPORT)
}

func firstUnprivilegedPort() uint16 {
	port := uint16(1024)
	if text, err := os.ReadFile("/proc/sys/net/ipv4/ip_unprivileged_port_start"); err == nil {
		_, _ = fmt.Sscan(string(text), &port)
	}
	return port
}
