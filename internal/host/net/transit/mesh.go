package transit

import (
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"

	"github.com/safchain/ethtool"
	"github.com/vishvananda/netlink"

	"kelp/internal/contract/nodefs"
	"kelp/internal/sys/netns"
)

// The link over which a node reaches the others.
const (
	// MeshMTU leaves room for WireGuard in a UDP datagram of the largest size.
	MeshMTU = 65000
	// MeshSegment is the largest TCP segment there, with its headers. A burst
	// is the unit of work, so a larger one would gain nothing.
	MeshSegment = 1440
	// meshSegments of them make a burst that fits MeshMTU.
	meshSegments = 46
)

var (
	// MeshMAC is the address of the node's end.
	MeshMAC = net.HardwareAddr{0x02, 'k', 'e', 'l', 'p', 3}
	// meshHopMAC is not that of the far end, whose kernel then ignores all.
	meshHopMAC = net.HardwareAddr{0x02, 'k', 'e', 'l', 'p', 4}
)

// LinkMesh routes the other nodes and their pods over a new veth pair, whose
// far end it returns. That end is in the namespace of far, which is empty.
func (s Spec) LinkMesh(far *netns.Thread, node *os.File) (index int, err error) {
	err = far.Do(func() error {
		attrs := netlink.NewLinkAttrs()
		attrs.Name, attrs.MTU = NodeLink, MeshMTU
		veth := netlink.NewVeth(attrs)
		veth.PeerName, veth.PeerHardwareAddr, veth.PeerNamespace = nodefs.MeshLink, MeshMAC, netlink.NsFd(node.Fd())
		if err := s.sysctls(map[string]string{"ipv6/conf/default/disable_ipv6": "1"}); err != nil {
			return err
		}
		if err := netlink.LinkAdd(veth); err != nil {
			return fmt.Errorf("make a veth pair: %w", err)
		}
		index = veth.Index
		if err := errors.Join(netlink.LinkSetUp(veth), netns.Enter(node)); err != nil {
			return err
		}
		return errors.Join(s.configureMesh(), netns.Enter(far.Namespace()))
	})
	return index, err
}

// FitMesh keeps the gateway's bursts to a size that crosses the mesh whole, as a
// published port's do on their way to a pod on another node.
func (g *Gateway) FitMesh() error {
	return g.Do(func() error {
		link, err := netlink.LinkByName(NodeLink)
		if err != nil {
			return err
		}
		return netlink.LinkSetGSOMaxSegs(link, meshSegments)
	})
}

func (s Spec) configureMesh() error {
	uplink, err := netlink.LinkByName("eth0")
	if err != nil {
		return err
	}
	link, err := netlink.LinkByName(nodefs.MeshLink)
	if err != nil {
		return err
	}
	err = errors.Join(
		s.sysctls(map[string]string{"ipv6/conf/" + nodefs.MeshLink + "/addr_gen_mode": "1"}),
		netlink.LinkSetGSOMaxSize(link, MeshMTU), netlink.LinkSetGSOMaxSegs(link, meshSegments),
		keepTCPOffloads(nodefs.MeshLink), netlink.LinkSetUp(link),
	)
	for _, f := range s.Families() {
		err = errors.Join(err,
			// Masquerading takes its address from the outgoing link.
			addAddress(link, f.Node(s.Index)),
			addNeighbour(link, f.MeshHop(), meshHopMAC),
			addRoutes(link, f.MeshHop(), f.Pods, f.Nodes),
			addRoutes(uplink, f.Gateway(), f.PodSlice(s.Index), single(f.Host()), single(f.Client()), single(f.OtherUser())),
		)
	}
	return err
}

// keepTCPOffloads has the kernel itself split and checksum what a packet socket
// cannot describe, or the mesh would not pass on: SCTP, UDP bursts and tunnels.
func keepTCPOffloads(link string) error {
	tool, err := ethtool.NewEthtool()
	if err != nil {
		return err
	}
	defer tool.Close()
	names, err := tool.FeatureNames(link)
	if err != nil {
		return fmt.Errorf("list the offloads of %s: %w", link, err)
	}
	off := map[string]bool{}
	for name := range names {
		bursts := strings.HasSuffix(name, "-segmentation") && !strings.HasPrefix(name, "tx-tcp") && name != "tx-generic-segmentation"
		if bursts || slices.Contains([]string{"tx-checksum-sctp", "tx-gso-list"}, name) {
			off[name] = false
		}
	}
	if err := tool.Change(link, off); err != nil {
		return fmt.Errorf("set the offloads of %s: %w", link, err)
	}
	return nil
}
