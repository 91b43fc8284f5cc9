// Package pointtopoint configures the ends of a link that has only two.
package pointtopoint

import (
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
)

// Configure gives one end its address and a route to the other. The
// neighbour is permanent: the first packet then waits for nothing, and the
// entry does not count against the limit that all namespaces of a host share.
func Configure(h *netlink.Handle, link netlink.Link, local, remote netip.Addr, remoteMAC net.HardwareAddr) error {
	index := link.Attrs().Index
	if err := h.AddrAdd(link, &netlink.Addr{IPNet: netipx.AddrIPNet(local), Flags: unix.IFA_F_NODAD | unix.IFA_F_NOPREFIXROUTE}); err != nil {
		return err
	}
	if err := h.NeighSet(&netlink.Neigh{LinkIndex: index, State: netlink.NUD_PERMANENT, IP: remote.AsSlice(), HardwareAddr: remoteMAC}); err != nil {
		return err
	}
	if err := h.RouteAdd(&netlink.Route{LinkIndex: index, Dst: netipx.AddrIPNet(remote), Scope: netlink.SCOPE_LINK}); err != nil {
		return err
	}
	return awaitLocal(h, local)
}

// awaitLocal rarely waits. Even with no duplicate detection, an IPv6 address
// takes packets only after a kernel thread has run, which a busy host delays.
func awaitLocal(h *netlink.Handle, a netip.Addr) error {
	for deadline := time.Now().Add(30 * time.Second); a.Is6(); time.Sleep(time.Millisecond) {
		if routes, _ := h.RouteGet(a.AsSlice()); len(routes) > 0 && routes[0].Type == unix.RTN_LOCAL {
			break
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("the kernel does not put %s to use", a)
		}
	}
	return nil
}
