// Package transit builds the network namespace that stands between a node and
// the host, and the node's link to it. No process lives there. Its routes make
// every address local, and its rules hand each flow to a socket of the agent;
// or, for another driver, it routes outside traffic to that driver's interface.
package transit

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"kelp/internal/contract/addrs"
	"kelp/internal/sys/netns"
)

// What the agent relies on in the gateway's namespace.
const (
	// NodeLink is the gateway's end of the link to the node.
	NodeLink = "node0"
	// ProxyPort is the loopback port that gets the node's TCP and UDP flows.
	ProxyPort = 1
	// Mark makes a packet local, whatever its destination.
	Mark = 1
	// DNSPort is where the gateway's address answers DNS.
	DNSPort = 53
)

// MaxMTU is the largest MTU that every driver takes.
const MaxMTU = 65520

// burstSize is how much TCP data crosses the node as one packet, if every link
// on its way allows that. Routes and rules cost the same for any size.
const burstSize = 512<<10 - 1024

// localTable is the routing table in which every address is local.
const localTable = 100

var (
	gatewayMAC = net.HardwareAddr{0x02, 'k', 'e', 'l', 'p', 1}
	nodeMAC    = net.HardwareAddr{0x02, 'k', 'e', 'l', 'p', 2}
)

// Spec describes a gateway and its node.
type Spec struct {
	Addresses addrs.Plan
	// Index is the node's.
	Index int
	// IPv6 says whether the kernel has it.
	IPv6 bool
}

// Families are the families that the link carries.
func (s Spec) Families() []addrs.Family {
	if s.IPv6 {
		return []addrs.Family{s.Addresses.IPv4, s.Addresses.IPv6}
	}
	return []addrs.Family{s.Addresses.IPv4}
}

// KernelHasIPv6 reports whether IPv6 sockets can be made.
func KernelHasIPv6() bool {
	_, err := os.Stat("/proc/sys/net/ipv6/conf/all")
	return err == nil
}

// HasIPv6 reports whether the links of a new namespace can have IPv6 addresses.
// With ipv6.disable_ipv6=1, the kernel has sockets but gives no address.
func HasIPv6(namespace *os.File) (has bool, _ error) {
	thread, err := netns.Join(namespace)
	if err != nil {
		return false, err
	}
	defer thread.Close()
	err = thread.Do(func() error {
		disabled, _ := os.ReadFile("/proc/sys/net/ipv6/conf/default/disable_ipv6")
		has = string(disabled) == "0\n"
		return nil
	})
	return has, err
}

// Gateway is the namespace. It passes nothing until Intercept or Forward.
type Gateway struct {
	*netns.Thread
	spec Spec
}

// New makes a gateway, and links the empty namespace node to it.
func New(spec Spec, node *os.File) (*Gateway, error) {
	thread, err := netns.New()
	if err != nil {
		return nil, err
	}
	g := &Gateway{thread, spec}
	err = g.Do(func() error {
		if err := g.link(node); err != nil {
			return fmt.Errorf("set up the gateway: %w", err)
		}
		if err := netns.Enter(node); err != nil {
			return err
		}
		if err := spec.configureNode(); err != nil {
			return fmt.Errorf("set up the node's network: %w", err)
		}
		return netns.Enter(g.Namespace())
	})
	if err != nil {
		g.Close()
		return nil, err
	}
	return g, nil
}

func (g *Gateway) link(node *os.File) error {
	// A new namespace copies the host's IPv4 settings, so those that matter are set.
	err := g.spec.sysctls(map[string]string{
		"ipv4/ip_forward": "0", "ipv4/conf/all/rp_filter": "0", "ipv4/conf/default/rp_filter": "0",
		"ipv4/conf/all/route_localnet": "0", "ipv4/conf/default/route_localnet": "0",
		// The agent answers pings, and only with what came back.
		"ipv4/icmp_echo_ignore_all": "1", "ipv6/icmp/echo_ignore_all": "1",
		// Nothing is delayed on a veth, so a closed connection's ports can be used at once.
		"ipv4/tcp_tw_reuse": "1", "ipv4/ip_local_port_range": "1024 65535",
		// Nor is anything lost there, so pacing and caution would only cost time.
		"ipv4/tcp_slow_start_after_idle": "0", "ipv4/tcp_congestion_control": "reno",
	})
	if err != nil {
		return err
	}
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU, attrs.HardwareAddr = NodeLink, MaxMTU, gatewayMAC
	veth := netlink.NewVeth(attrs)
	veth.PeerName, veth.PeerHardwareAddr, veth.PeerNamespace = "eth0", nodeMAC, netlink.NsFd(node.Fd())
	if err := netlink.LinkAdd(veth); errors.Is(err, unix.EOPNOTSUPP) {
		return errors.New("the kernel has no veth devices; ask an admin to run: modprobe veth")
	} else if err != nil {
		return fmt.Errorf("make a veth pair: %w", err)
	}
	lo, link, err := bringUp(NodeLink)
	if err != nil {
		return err
	}
	for _, f := range g.spec.Families() {
		peer := f.Node(g.spec.Index)
		err := errors.Join(
			addAddress(link, f.Gateway()),
			addNeighbour(link, peer, nodeMAC),
			addRoutes(link, peer, f.Pods, f.Services, f.Nodes),
			addLocal(lo, unix.RT_TABLE_LOCAL, single(f.Host())),
			addLocal(lo, localTable, everything(peer)),
			addLocalRule(peer, func(r *netlink.Rule) { r.Mark = Mark }),
		)
		if err != nil {
			return err
		}
	}
	return nil
}

func (s Spec) configureNode() error {
	err := s.sysctls(map[string]string{
		"ipv4/ip_forward": "1", "ipv6/conf/all/forwarding": "1", "ipv6/conf/default/forwarding": "1",
	})
	if err != nil {
		return err
	}
	lo, link, err := bringUp("eth0")
	if err != nil {
		return err
	}
	for _, f := range s.Families() {
		err := errors.Join(
			addAddress(lo, f.DNS()),
			addAddress(link, f.Node(s.Index)),
			addNeighbour(link, f.Gateway(), gatewayMAC),
			addRoutes(link, f.Gateway(), everything(f.Gateway())),
		)
		if err != nil {
			return err
		}
	}
	return s.nodeRules()
}

// Intercept gives all of the node's traffic to the agent. The error is
// ErrNoTProxy if another driver might still work.
func (g *Gateway) Intercept() error {
	return g.Do(func() error {
		if err := g.spec.interceptRules(); err != nil {
			return err
		}
		for _, f := range g.spec.Families() {
			if err := addLocalRule(f.Gateway(), func(r *netlink.Rule) { r.IifName = NodeLink }); err != nil {
				return err
			}
		}
		return nil
	})
}

// Forward lets what the agent allows leave through the link called name, and sets
// its MTU unless that is 0. The agent still serves DNS, the host's loopback and
// published ports.
// The driver's own addresses, routers, stay closed whatever the settings say.
func (g *Gateway) Forward(name string, mtu int, routers ...netip.Addr) error {
	return g.Do(func() error {
		if err := g.spec.forwardRules(name, routers); err != nil {
			return err
		}
		err := g.spec.sysctls(map[string]string{
			"ipv4/ip_forward": "1", "ipv6/conf/all/forwarding": "1",
			// A pod hears of each refusal, and not only of one a second.
			"ipv4/icmp_ratelimit": "0", "ipv6/icmp/ratelimit": "0",
			"ipv6/conf/" + name + "/addr_gen_mode": "1",
		})
		if err != nil {
			return err
		}
		// A half-closed connection may wait as long here as in the node, which logs it if an old kernel refuses.
		_ = g.spec.sysctls(map[string]string{"netfilter/nf_conntrack_tcp_timeout_close_wait": "3600"})
		_, link, err := bringUp(name)
		if err == nil && mtu != 0 {
			err = netlink.LinkSetMTU(link, mtu)
		}
		if err == nil && g.spec.IPv6 {
			err = addAddress(link, outLinkLocal)
		}
		return err
	})
}

// outLinkLocal is the link-local address of a driver's link. The kernel would first try out one of
// its own, with packets from "::", and pasta sends its answers to the last address that it has seen.
var outLinkLocal = netip.MustParseAddr("fe80::100")

// Way is how a driver's link leads out, for one IP version.
type Way struct{ Address, Router netip.Addr }

// Route replaces the way out, over the link called name.
func (g *Gateway) Route(name string, w Way) error {
	return g.Do(func() error {
		link, err := netlink.LinkByName(name)
		if err != nil {
			return err
		}
		held, err := netlink.AddrList(link, int(family(w.Address)))
		for _, a := range held {
			if a.Scope == unix.RT_SCOPE_UNIVERSE {
				err = errors.Join(err, netlink.AddrDel(link, &a))
			}
		}
		return errors.Join(err, addAddress(link, w.Address), addRoutes(link, w.Router, everything(w.Router)))
	})
}
