package cni

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"kelp/internal/contract/nodefs"
	"kelp/internal/sys/pointtopoint"
)

func linkName(containerID string) string {
	sum := sha256.Sum256([]byte(containerID))
	return (nodefs.PodLinkPrefix + hex.EncodeToString(sum[:]))[:unix.IFNAMSIZ-1]
}

// The hardware addresses follow from the pod's first address, as software that
// derives an identity from them expects them to differ across the cluster.
func podMAC(a Attachment) net.HardwareAddr  { return mac(0, a) }
func nodeMAC(a Attachment) net.HardwareAddr { return mac(1, a) }

func mac(end byte, a Attachment) net.HardwareAddr {
	b := a.Addrs[0].As16()
	return append(net.HardwareAddr{0x6a, end}, b[12:]...)
}

// addLink makes the veth pair and configures both ends.
func addLink(a Attachment, c *config, nsPath, ifName string) error {
	ns, err := netns.GetFromPath(nsPath)
	if err != nil {
		return fmt.Errorf("open the pod's network namespace: %w", err)
	}
	defer ns.Close()
	pod, err := netlink.NewHandleAt(ns, unix.NETLINK_ROUTE)
	if err != nil {
		return fmt.Errorf("enter the pod's network namespace: %w", err)
	}
	defer pod.Close()
	node, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer node.Close()

	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU, attrs.HardwareAddr = a.Link, c.MTU, nodeMAC(a)
	attrs.NumTxQueues, attrs.NumRxQueues = 1, 1
	veth := netlink.NewVeth(attrs)
	veth.PeerName, veth.PeerHardwareAddr, veth.PeerNamespace = ifName, podMAC(a), netlink.NsFd(ns)
	if err := node.LinkAdd(veth); err != nil {
		return fmt.Errorf("create the pod's veth pair: %w", err)
	}
	peer, err := pod.LinkByName(ifName)
	if err != nil {
		return err
	}
	// Large packets are split at the first link that does not take them whole.
	if uplink, err := node.LinkByName("eth0"); err == nil && uplink.Attrs().GSOIPv4MaxSize > 0 {
		size := int(uplink.Attrs().GSOIPv4MaxSize)
		if err := errors.Join(node.LinkSetGSOIPv4MaxSize(veth, size), pod.LinkSetGSOIPv4MaxSize(peer, size)); err != nil {
			return fmt.Errorf("set the packet size of the pod's link: %w", err)
		}
	}
	if mesh, err := node.LinkByName(nodefs.MeshLink); err == nil {
		count := int(mesh.Attrs().GSOMaxSegs)
		if err := errors.Join(node.LinkSetGSOMaxSegs(veth, count), pod.LinkSetGSOMaxSegs(peer, count)); err != nil {
			return fmt.Errorf("set the packet size of the pod's link: %w", err)
		}
	}
	if err := tuneIPv6(a); err != nil {
		return err
	}
	if err := errors.Join(node.LinkSetUp(veth), pod.LinkSetUp(peer)); err != nil {
		return fmt.Errorf("bring the pod's link up: %w", err)
	}
	for i, addr := range a.Addrs {
		via := gateway(c.Slices[i])
		if err := pointtopoint.Configure(node, veth, via, addr, podMAC(a)); err != nil {
			return fmt.Errorf("route to %s: %w", addr, err)
		}
		if err := pointtopoint.Configure(pod, peer, addr, via, nodeMAC(a)); err != nil {
			return fmt.Errorf("give the pod %s: %w", addr, err)
		}
		if err := pod.RouteAdd(&netlink.Route{LinkIndex: peer.Attrs().Index, Gw: via.AsSlice(), MTU: c.SendMTU}); err != nil {
			return fmt.Errorf("give the pod a default route: %w", err)
		}
	}
	return nil
}

// tuneIPv6 leaves the node's end no link-local address, which would be a way
// into the node that no address in a policy names, and makes it deaf to a pod
// that poses as a router.
func tuneIPv6(a Attachment) error {
	if !a.Addrs[len(a.Addrs)-1].Is6() {
		if err := sysctl("ipv6", a.Link, "disable_ipv6", "1"); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil // The kernel has no IPv6.
	}
	return errors.Join(sysctl("ipv6", a.Link, "addr_gen_mode", "1"), sysctl("ipv6", a.Link, "accept_ra", "0"))
}

func sysctl(family, link, name, value string) error {
	return os.WriteFile("/proc/sys/net/"+family+"/conf/"+link+"/"+name, []byte(value), 0)
}

// removeLink removes the pair, unless it went with the pod's namespace.
func removeLink(name string) error {
	link, err := netlink.LinkByName(name)
	if err == nil {
		err = netlink.LinkDel(link)
	}
	if _, gone := errors.AsType[netlink.LinkNotFoundError](err); err == nil || gone || errors.Is(err, unix.ENODEV) {
		return nil
	}
	return fmt.Errorf("remove link %s: %w", name, err)
}

func checkRoutes(a Attachment) error {
	link, err := netlink.LinkByName(a.Link)
	if err != nil {
		return fmt.Errorf("find link %s: %w", a.Link, err)
	}
	for _, addr := range a.Addrs {
		routes, err := netlink.RouteGet(addr.AsSlice())
		if err != nil || len(routes) == 0 || routes[0].LinkIndex != link.Attrs().Index {
			return fmt.Errorf("%s is not routed to link %s", addr, a.Link)
		}
	}
	return nil
}

func toAddr(ip net.IP) netip.Addr {
	a, _ := netipx.FromStdIP(ip)
	return a
}
